"""Inputs on the Hugging Face Hub: `hf://owner/repo[@revision]/path`.

Planners know only paths. To plan before downloading they get an outline: a temporary folder that
has the configurations whole, and of each weights file only the header.
"""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import unquote

from filelock import FileLock

from engine.errors import StudioError, writing
from engine.files.header import MAX_HEADER_BYTES, OUTLINES
from engine.files.model import open_model
from engine.files.names import is_safetensors
from engine.progress import Progress, Watcher
from engine.units import format_bytes

Token = str | Literal[False] | None  # None is the token of this machine's user, False is none

TIMEOUT_S = 60  # the client has none of its own

_REFERENCE = re.compile(r"hf:/(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.+))?")
_FIRST_BYTES = 1 << 18
_MOST_FILES = 1000
# An embedding's plan depends on its values. It has a short header, or is a small pickle.
_SHORT_HEADER, _LARGEST_EMBEDDING = 2048, 300_000_000
_LARGEST_CONFIGURATION = 50_000_000


def scheme_of(path: Path) -> str | None:
    """`hf` for the Hub. The app has more, for its uploads and results."""
    match = re.fullmatch(r"(\w{2,}):", next(iter(path.parts), ""))
    return match[1] if match else None


def is_on_hub(path: Path) -> bool:
    return scheme_of(path) == "hf"


def show_path(path: Path) -> str:
    """As it is typed. `Path` drops the second slash of a reference."""
    scheme = scheme_of(path)
    return f"{scheme}://{'/'.join(path.parts[1:])}" if scheme else str(path)


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turn the Hub client's failures into a message."""
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise StudioError(
            f"{subject}: is gated. Accept its terms on the Hub, and give a token "
            "(`hf auth login`, or the token field in the app)."
        ) from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise StudioError(
            f"{subject}: the Hub has no such repository or revision, or it is private. Check the "
            "name, or give a token (`hf auth login`, or the token field in the app)."
        ) from error
    except errors.HfHubHTTPError as error:
        raise StudioError(
            f"{subject}: the Hub answered with status {error.response.status_code}. "
            "Check the name and your token's permissions, or try again later."
        ) from error
    except errors.HFValidationError as error:
        raise StudioError(f"{subject}: is no name of a repository. Use owner/repo.") from error
    except errors.OfflineModeIsEnabled as error:
        raise StudioError(
            f"{subject}: needs the Hub, and HF_HUB_OFFLINE is set. Unset it, or give a local path."
        ) from error
    # Xet fails with the built-in kinds, and a proxy's page in place of JSON is a ValueError.
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
        raise StudioError(
            f"{subject}: the transfer failed ({type(error).__name__}). "
            "Check the connection and the free disk space, and try again."
        ) from error


@dataclass(frozen=True)
class _Remote:
    """A reference, pinned to a commit. `root` stands for the top of its repository."""

    reference: Path
    repo: str
    commit: str
    inner: str
    root: Path
    token: Token
    cache: Path | None

    def files(self, names: list[str]) -> list[str]:
        """The files that opening this input may look at."""
        names = [n for n in names if not re.search(r"^/|(^|/)\.|[\\:]", n)]
        target = PurePosixPath(self.inner)
        if self.inner not in names:
            return [n for n in names if target in list(PurePosixPath(n).parents)[:2]]
        if target.suffix == ".json":
            return [n for n in names if PurePosixPath(n).parent == target.parent]
        return [n for n in names if n in {self.inner, str(target.with_name("adapter_config.json"))}]

    def outline(self, name: str) -> tuple[Path, int]:
        """Write what planners read of a file, and return its true size."""
        start, size = self._first(name, _FIRST_BYTES)
        wanted = 0
        if is_safetensors(name) and start[8:9] == b"{":
            wanted = min(8 + int.from_bytes(start[:8], "little"), MAX_HEADER_BYTES)
        if name == self.inner and wanted < _SHORT_HEADER and size < _LARGEST_EMBEDDING:
            wanted = size
        elif re.fullmatch(r"(?!tokenizer|vocab).*\.json", PurePosixPath(name).name):
            wanted = _LARGEST_CONFIGURATION
        if min(wanted, size) > len(start):
            start, _ = self._first(name, wanted)
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(start)
        return path, size

    def _first(self, name: str, count: int) -> tuple[bytes, int]:
        from huggingface_hub import hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            http_stream_backoff,
        )

        url = hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers(token=self.token)
        headers |= {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET", url, max_retries=3, headers=headers, follow_redirects=True, timeout=TIMEOUT_S
        ) as response:
            if response.status_code == 416:
                return b"", 0
            hf_raise_for_status(response)
            # Small files are sent whole, whatever the range.
            content = next(response.iter_bytes(count), b"")
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            return content, int(size or response.headers.get("Content-Length") or len(content))

    def needed(self, sizes: dict[Path, int], parts: Collection[str] | None) -> dict[str, int]:
        """The files that the input is made of. Its repository may hold other variants."""
        target = self.root / self.inner
        if target in sizes and not is_safetensors(target) and target.suffix.lower() != ".json":
            return {self.inner: sizes[target]}  # a picture, a video or a pickled embedding
        model = open_model(target)
        weights = {header.path for header in model.headers}
        sides = set(model.side_files().values())
        folders = {target, *(target / part for part in parts or ())}
        return {
            path.relative_to(self.root).as_posix(): size
            for path, size in sizes.items()
            if path.is_relative_to(self.root)
            and (path in weights or path in sides or path.suffix == ".json")
            and (parts is None or path.parent in folders)
        }


@dataclass
class Outlines:
    """`sizes` are those of the real files."""

    remotes: list[_Remote] = field(default_factory=list)
    sizes: dict[Path, int] = field(default_factory=dict)

    @property
    def places(self) -> dict[Path, Path]:
        return {remote.reference: remote.root / remote.inner for remote in self.remotes}

    def download(
        self, watch: Watcher, parts: Mapping[Path, Collection[str]] | None = None
    ) -> dict[Path, Path]:
        """Fetch into the Hub client's cache, and say where each input is.

        Of a folder that is among `parts`, only those subfolders are fetched."""
        from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

        files = [
            (remote, *file)
            for remote in self.remotes
            for file in remote.needed(self.sizes, (parts or {}).get(remote.reference)).items()
        ]
        missing = {
            (remote.repo, remote.commit, name): size
            for remote, name, size in files
            if not try_to_load_from_cache(remote.repo, name, remote.cache, remote.commit)
        }
        total, cache = sum(missing.values()), Path(files[0][0].cache or constants.HF_HUB_CACHE)
        with writing(cache):
            cache.mkdir(parents=True, exist_ok=True)
        for remote in self.remotes:
            _clear_abandoned(Path(remote.cache or constants.HF_HUB_CACHE), remote.repo)
        if total > (free := shutil.disk_usage(cache).free):
            raise StudioError(
                f"{show_path(files[0][0].reference)}: the download takes {format_bytes(total)}, "
                f"and the disk has {format_bytes(free)} free. Free some, or set HF_HOME."
            )
        places, bar = {}, _bar_for(watch, total)
        watch(Progress("Downloading", 0, total))
        for remote, name, _ in files:
            with explained(show_path(remote.reference)):
                path = hf_hub_download(
                    remote.repo,
                    name,
                    revision=remote.commit,
                    token=remote.token,
                    cache_dir=remote.cache,
                    tqdm_class=bar,
                )
            places[remote.reference] = Path(path).parents[name.count("/")] / remote.inner
        return places


def _clear_abandoned(cache: Path, repo: str) -> None:
    """The client never resumes what a killed process left. A download holds its blob's lock."""
    folder = f"models--{repo.replace('/', '--')}"
    for part in (cache / folder).glob("blobs/*.*.incomplete"):
        lock = cache / ".locks" / folder / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            part.unlink()


def _bar_for(watch: Watcher, total: int) -> Any:
    from tqdm import tqdm

    done = 0

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *_: object, **__: object) -> None:
            super().__init__(disable=True)

        def update(self, n: int = 1) -> None:
            nonlocal done
            done += int(n)
            watch(Progress("Downloading", min(done, total), total))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without this, a Xet download makes a second bar, and each byte counts twice."""

        set_transfer_postfix_str = update_transfer

    return Bar


@dataclass(frozen=True)
class HubClient:
    """Access to the Hub with one person's token. `caches` replace the usual one, by reference."""

    token: Token = field(default=None, repr=False)
    caches: Mapping[Path, Path] = field(default_factory=dict)

    @contextmanager
    def outlined(self, references: Iterable[Path]) -> Iterator[Outlines]:
        """Within the block, outlines open as the real files do. Messages name the references."""
        outlines = Outlines()
        if not (references := list(dict.fromkeys(references))):
            yield outlines
            return
        with tempfile.TemporaryDirectory(prefix="consensus-") as scratch:
            for number, reference in enumerate(references):
                with explained(show_path(reference)):
                    self._add(outlines, reference, Path(scratch, str(number)))
            earlier = OUTLINES.set({**OUTLINES.get(), **outlines.sizes})
            try:
                yield outlines
            except StudioError as error:
                message = str(error)
                for remote in outlines.remotes:
                    message = message.replace(str(remote.root), f"hf://{remote.repo}")
                raise type(error)(message) from error
            finally:
                OUTLINES.reset(earlier)

    def files_beside(self, reference: Path) -> set[Path]:
        """References to the files in the same folder as this one."""
        with explained(show_path(reference)):
            remote, names = self._look_up(reference, Path())
        folder = PurePosixPath(remote.inner).parent
        return {
            reference.with_name(p.name) for p in map(PurePosixPath, names) if p.parent == folder
        }

    def _cache_for(self, reference: Path) -> Path | None:
        """Weights that were found beside an input are kept where it is."""
        beside = (cache for path, cache in self.caches.items() if path.parent == reference.parent)
        is_weights = is_safetensors(reference)
        return self.caches.get(reference) or (next(beside, None) if is_weights else None)

    def _look_up(self, reference: Path, folder: Path) -> tuple[_Remote, list[str]]:
        """With the names of all files in its repository."""
        from huggingface_hub import HfApi

        if not (match := _REFERENCE.fullmatch(reference.as_posix())):
            raise StudioError(
                f"{show_path(reference)}: is no Hub reference. Use hf://owner/repo[@revision]/path."
            )
        repo, revision, inner = match[1], match[2] and unquote(match[2]), match[3] or ""
        info = HfApi(token=self.token).model_info(repo, revision=revision, timeout=TIMEOUT_S)
        root, cache = folder / repo.partition("/")[2], self._cache_for(reference)
        remote = _Remote(reference, repo, str(info.sha), inner, root, self.token, cache)
        return remote, [file.rfilename for file in info.siblings or ()]

    def _add(self, outlines: Outlines, reference: Path, folder: Path) -> None:
        shown, (remote, everything) = show_path(reference), self._look_up(reference, folder)
        if not (names := remote.files(everything)):
            raise StudioError(
                f"{shown}: the repository has no such file or folder. Check the path."
            )
        if len(names) > _MOST_FILES:
            raise StudioError(
                f"{shown}: holds {len(names):,} files, and the limit is {_MOST_FILES:,}. "
                "Name the file or folder that you mean."
            )
        with ThreadPoolExecutor(8) as pool:
            outlines.sizes.update(pool.map(remote.outline, names))
        outlines.remotes.append(remote)
