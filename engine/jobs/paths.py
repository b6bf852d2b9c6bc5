"""Where jobs keep their files, and the references by which visitors name them.

    upload://ID/name    job://ID/name    models://category/name    example://name    hf://...

A private deployment takes full paths too. An upload's id cannot be guessed, and is the key to it.
"""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engine.errors import StudioError, writing
from engine.files.model import SHARD
from engine.files.names import is_printable, is_safetensors
from engine.files.references import parts_of, scheme_of
from engine.files.source import Location
from engine.jobs.record import Job, Status

CATEGORIES = {
    "checkpoint": "checkpoints",
    "diffusion-model": "diffusion_models",
    "text-encoder": "text_encoders",
    "lora": "loras",
    "embedding": "embeddings",
    "vae": "vae",
}
KEPT_WITH_JOB = ("upload", "job", "example")

_LONGEST_NAME = 200


def label_of(reference: Location) -> str:
    """An input's name for people, which is also its path on the command line."""
    scheme = scheme_of(reference)
    if scheme == "models":
        return "/".join(parts_of(reference))
    return reference.name if scheme in KEPT_WITH_JOB else str(reference)


def hide_folders(text: str, folders: Iterable[Path]) -> str:
    """Take the server's folders out of a message. One that is its subject becomes "The result"."""
    for folder in sorted(map(str, folders), key=len, reverse=True):
        start = rf"(?<![\w/]){re.escape(folder)}"
        text = re.sub(rf"{start}[/\\]", "", text)
        text = re.sub(rf"{start}(?=: )", "The result", text)
    return text


def _is_plain(part: str) -> bool:
    return bool(part) and is_printable(part) and not re.search(r"^\.|[\\:]", part)


def check_name(name: str) -> None:
    """A result's name may have folders in it, and never leaves the one that it is given."""
    parts = name.removesuffix("/").split("/")
    if not all(map(_is_plain, parts)) or len(name.encode()) > _LONGEST_NAME:
        raise StudioError(
            f"{name[:_LONGEST_NAME]}: cannot name a result. Use up to {_LONGEST_NAME} letters, "
            "such as portraits/mix, with no colon or backslash, and no dot or slash at the start."
        )


def inside(root: Path, parts: Sequence[str]) -> Path | None:
    """The path under `root`, or None if a part is hidden or could lead out of it."""
    return root.joinpath(*parts) if parts and all(map(_is_plain, parts)) else None


def visible_files(folder: Path) -> Iterator[Path]:
    """Unfinished files are in hidden folders. Links are followed, but never in a circle."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_plain, folders))
        yield from (Path(parent, name) for name in sorted(filter(_is_plain, files)))


def link(source: Path, target: Path) -> None:
    """Hard-link a file, or a folder's files, and copy them where that is not possible."""
    with writing(Path(target.name)):
        for file in visible_files(source) if source.is_dir() else [source]:
            new = target / file.relative_to(source)
            new.parent.mkdir(parents=True, exist_ok=True)
            try:
                new.hardlink_to(file.resolve())
            except OSError:  # another disk, or one without links
                shutil.copyfile(file, new)


@dataclass(frozen=True)
class JobPaths:
    data: Path
    models: Path | None

    @property
    def uploads(self) -> Path:
        return self.data / "uploads"

    @property
    def incoming(self) -> Path:
        """Uploads arrive here, on the disk where they can be linked."""
        return self.data / "incoming"

    @property
    def jobs(self) -> Path:
        return self.data / "jobs"

    def folder(self, job: Job) -> Path:
        return self.jobs / job.id

    def reports(self, job: Job) -> Path:
        return self.folder(job) / "reports"

    def downloads(self, job: Job) -> Path:
        return self.folder(job) / "hub"

    def result_root(self, job: Job) -> Path:
        return self.shelf(job.shelf) if job.shelf else self.folder(job) / "result"

    def shelf(self, category: str) -> Path:
        if self.models is None:
            raise StudioError("This machine has no models folder. Set CONSENSUS_MODELS_DIR.")
        return self.models / category

    def kept_input(self, job: Job, reference: Location) -> Path:
        """The job's own link to an input, which outlives the upload or job that it came from."""
        digest = hashlib.sha256(str(reference).replace("://", ":/", 1).encode()).hexdigest()[:12]
        return self.folder(job) / "inputs" / digest / reference.name

    def in_models(self, reference: Location) -> Path:
        category, rest = "".join(parts_of(reference)[:1]), parts_of(reference)[1:]
        if category in CATEGORIES.values() and (path := inside(self.shelf(category), rest)):
            return path
        raise StudioError(f"{reference}: is not in the models folder. Choose from the list.")

    def list_models(self, categories: Sequence[str]) -> list[str]:
        """References to files, and to the folders that hold a model with its configuration."""
        found: dict[Path, None] = {}
        for category in categories if self.models else ():
            root = self.shelf(category)
            pickles = (".pt", ".bin", ".pth") if category == "embeddings" else ()
            for file in visible_files(root):
                path = file.relative_to(root.parent)
                if not found.keys().isdisjoint(path.parents):
                    continue
                if is_safetensors(file) or file.suffix.lower() in pickles:
                    found[_model_around(file, root).relative_to(root.parent)] = None
        return [f"models://{path.as_posix()}" for path in found]

    def take_uploads(self, files: Sequence[Path]) -> list[str]:
        """Keep uploads, and return their references. Shards or a configuration make one model."""
        if not all(file.resolve().is_relative_to(self.incoming.resolve()) for file in files):
            raise StudioError("Only uploaded files can be added. Upload them again.")
        for file in files:
            if not _is_plain(file.name):
                raise StudioError(f"{file.name}: begins with a dot or has a colon. Rename it.")
        are_shards = all(SHARD.search(file.name) for file in files)
        has_config = any(file.suffix.lower() == ".json" for file in files)
        if len(files) < 2 or not (are_shards or has_config):
            return [self._keep_upload(file.name, {Path(): file}) for file in files]
        weights = next(filter(is_safetensors, files), files[0])
        by_name = {Path(file.name): file for file in files}
        if len(by_name) < len(files):
            raise StudioError("Two of these files have one name. Upload one model at a time.")
        return [self._keep_upload(SHARD.sub("", weights.stem) or "model", by_name)]

    def _keep_upload(self, name: str, files: dict[Path, Path]) -> str:
        key = secrets.token_hex(16)
        for inner, file in files.items():
            link(file, self.uploads / key / name / inner)
        return f"upload://{key}/{name}"

    def results(self, status: Status) -> dict[str, Path]:
        """A job's result files by name. They are whole, even if it was killed afterwards."""
        job, ending = status.job, status.ending
        if not ending or (job.shelf and not self.models):
            return {}
        root = self.result_root(job)
        if not job.shelf:
            return {file.relative_to(root).as_posix(): file for file in visible_files(root)}
        files = {}
        for name, changed_ns in ending.shelved.items():
            with suppress(OSError):  # the user may have replaced or removed it since
                if (root / name).stat().st_mtime_ns == changed_ns:
                    files[name] = root / name
        return files


def _model_around(file: Path, root: Path) -> Path:
    """The pipeline or model folder that a weights file is part of, or else the file."""
    marks = {"model_index.json": 2, "config.json": 1, "adapter_config.json": 1}
    for mark, depth in marks.items():
        for folder in file.parents[:depth]:
            if root in folder.parents and (folder / mark).is_file():
                return folder
    return file.parent if SHARD.search(file.name) and file.parent != root else file
