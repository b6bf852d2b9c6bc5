"""Outputs appear under their names whole, or not at all.

They are written in a hidden folder beside their destination, synced, and renamed. A lock marks the
folder as in use, so a second job for the same name is refused, and what a killed job left behind is
removed by the next job that writes there.

A folder that exists cannot be replaced in one step. Its earlier files are all set aside before any
new one arrives, so it never holds both. If that is interrupted, whoever next holds the hidden
folder puts the earlier files back or, if all were out already, brings the rest of the new ones in.
"""

import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from engine.errors import StudioError, writing
from engine.files.model import MANIFESTS
from engine.files.names import WINDOWS_RULE, folded, is_safetensors, suits_windows
from engine.files.source import Location, local_file
from engine.units import format_bytes

_STAGES = f".consensus-{'[0-9a-f]' * 16}.partial"
# Folders in a stage: new files, those that they replace, and the new once the earlier are all out.
_NEW, _EARLIER, _DUE = "tree", "earlier", "due"
_ON_WINDOWS = sys.platform == "win32"


@dataclass(frozen=True)
class Destination:
    """`path` is a job's one file, or the folder that holds its files."""

    path: Path
    sizes: Mapping[Path, int]  # every file, in bytes
    overwrite: bool
    inputs: Collection[Location] = ()

    def check(self) -> None:
        """Refuse now, without writing, whatever would stop publication later."""
        with writing(self.path):
            self._check_names()
            folder = nearest_existing(self._home())
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            # Only taking its lock tells whether a stage is abandoned, so `staged` looks again.
            self._check_room(_staged_bytes(folder))

    def _check_room(self, reclaimable_bytes: int = 0) -> None:
        needed = sum(self.sizes.values())
        free = shutil.disk_usage(nearest_existing(self._home())).free
        if needed > free + reclaimable_bytes:
            raise StudioError(
                f"{self.path}: needs {format_bytes(needed)}, but the disk has "
                f"{format_bytes(free)} free. Free some space, or write to another disk."
            )

    @contextmanager
    def staged(self) -> Iterator[dict[Path, Path]]:
        """Yield a stand-in of full size for each file. `publish` them before the block ends."""
        with writing(self.path):
            home = self._home()
            # A folder's first job was staged beside it.
            for folder in {nearest_existing(home), self.path.parent}:
                clear_abandoned(folder)
            home.mkdir(parents=True, exist_ok=True)
            # However a destination is spelled or linked to, its jobs must meet at one stage.
            name = "" if home == self.path else folded(self.path.name)
            digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
            stage = home / f".consensus-{digest}.partial"
            try:
                # The wait outlasts another job's look at whether the stage is abandoned.
                with _holding(stage, timeout_s=0.5):
                    self._check_names()
                    self._check_room()
                    # No stand-in ends in .safetensors: model pickers look into hidden folders.
                    parts = {path: stage / f"{i}.part" for i, path in enumerate(self.sizes)}
                    for path, part in parts.items():
                        _reserve(part, self.sizes[path])
                    yield parts
            except Timeout:
                raise StudioError(
                    f"{self.path}: another job is writing it. Wait, or choose another name."
                ) from None

    def publish(self, parts: Mapping[Path, Path]) -> None:
        """Sync the finished stand-ins, and give them their names."""
        sync_files(parts.values())
        self._check_names()
        stage = next(iter(parts.values())).parent
        if self.path in parts:
            _move(parts[self.path], self.path)
        elif self.path.exists():
            self._replace_files(parts, stage)
        else:
            for path, part in parts.items():
                _move(part, stage / _NEW / path.relative_to(self.path))
            (stage / _NEW).rename(self.path)
        _sync_folder(self._home())

    def _replace_files(self, parts: Mapping[Path, Path], stage: Path) -> None:
        """Replace some files of a folder. Whatever else it holds stays."""
        for path in sorted(parts, key=_arrival_order, reverse=True):
            # The stage is beside the folder if that has appeared only since the job began.
            name = f"{path.relative_to(stage.parent)}.part"
            _move(parts[path], stage / _NEW / name)
            if path.exists():
                _move(path, stage / _EARLIER / name, blamed=path)
        (stage / _NEW).rename(stage / _DUE)
        _sync_folder(stage)
        _settle(stage)

    def _home(self) -> Path:
        # An existing folder may be a mount point, and a rename cannot cross into one.
        return self.path if self.path.is_dir() else self.path.parent

    def _check_names(self) -> None:
        for path in self.sizes:
            parts = path.relative_to(path.anchor).parts
            if _ON_WINDOWS and not all(map(suits_windows, parts)):
                raise StudioError(f"{path}: {WINDOWS_RULE}. Choose another name.")
            if not (blocker := nearest_existing(path.parent)).is_dir():
                raise StudioError(
                    f"{path}: {blocker} is a file, not a folder. Choose another path."
                )
            if not path.exists():
                continue
            local = filter(None, map(local_file, self.inputs))
            if any(source.exists() and path.samefile(source) for source in local):
                raise StudioError(
                    f"{path}: is an input, and is never replaced. Choose another name."
                )
            if not path.is_file():
                raise StudioError(f"{path}: exists and is not a file. Choose another name.")
            if not self.overwrite:
                raise StudioError(
                    f"{path}: exists already. Choose another name, or add --overwrite."
                )


def clear_abandoned(folder: Path) -> None:
    """Remove what killed jobs have left in a folder."""
    for stage in folder.glob(_STAGES):
        with suppress(OSError), _holding(stage, timeout_s=0):
            pass


def _staged_bytes(folder: Path) -> int:
    total = 0
    for part in folder.glob(f"{_STAGES}/*.part"):
        with suppress(FileNotFoundError):  # its job has just ended
            total += part.stat().st_size
    return total


def sync_files(paths: Collection[Path]) -> None:
    """Wait until the disk has these files."""
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def write_file(path: Path, pieces: Iterable[bytes], *, overwrite: bool) -> None:
    """Publish one file whose size is not known beforehand."""
    destination = Destination(path, {path: 0}, overwrite)
    with destination.staged() as parts:
        with parts[path].open("wb") as file:
            file.writelines(pieces)
        destination.publish(parts)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def _acquire(lock: BaseFileLock) -> AbstractContextManager[object]:
    for _ in range(100):
        # Another job may remove the empty folder between its making and the lock's.
        with suppress(FileNotFoundError, FileExistsError):
            return lock.acquire()
    return lock.acquire()


@contextmanager
def _holding(stage: Path, *, timeout_s: float) -> Iterator[None]:
    """Own a staging folder, empty at first and gone afterwards."""
    lock = stage / "lock"
    try:
        with _acquire(FileLock(lock, timeout=timeout_s)):
            try:
                _empty(stage)
                yield
            finally:
                _empty(stage)
                # Unlinked while held, so that no one else holds it meanwhile. Windows does not
                # allow that, and there the release removes it.
                with suppress(OSError):
                    lock.unlink()
    finally:
        with suppress(OSError):
            stage.rmdir()


def _arrival_order(path: Path) -> tuple[bool, bool]:
    """Weights come after their configuration, and last of all what makes a folder a pipeline."""
    return path.name in MANIFESTS, is_safetensors(path)


def _settle(stage: Path) -> None:
    """Make a folder whole: with the new files if they are due, and otherwise with the earlier."""
    kept = stage / (_DUE if (stage / _DUE).exists() else _EARLIER)
    parts = {stage.parent / p.relative_to(kept).with_suffix(""): p for p in kept.rglob("*.part")}
    for path in sorted(parts, key=_arrival_order):
        if not path.exists():  # what has been put there since a kill stays
            path.parent.mkdir(parents=True, exist_ok=True)
            parts[path].replace(path)


def _empty(stage: Path) -> None:
    _settle(stage)
    for part in stage.glob("*.part"):
        part.unlink()
    for name in (_NEW, _EARLIER, _DUE):
        shutil.rmtree(stage / name, ignore_errors=True)


def _reserve(path: Path, size: int) -> None:
    with path.open("xb") as file:
        file.truncate(size)
        # Claiming the blocks now finds a full disk before any work, and makes writing faster.
        if size and sys.platform == "linux":
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in {errno.EOPNOTSUPP, errno.EINVAL}:  # some disks cannot
                    raise


def _move(source: Path, target: Path, *, blamed: Path | None = None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except PermissionError as error:  # Windows moves and replaces no file that is open
        raise StudioError(
            f"{blamed or target}: cannot be replaced ({error.strerror}). "
            "Close the program that has it open, or choose another name."
        ) from error


def _sync_folder(folder: Path) -> None:
    # The files are in place by now. Windows and some network drives cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
