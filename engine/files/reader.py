"""Reading byte ranges of inputs into buffers that the caller reuses.

Inputs are not memory-mapped: a mapped file that is shortened kills the process.
"""

import io
from collections.abc import Mapping
from pathlib import Path

import psutil

from engine.errors import StudioError, reading
from engine.files.header import OUTLINES, Stamp
from engine.numerics.arrays import Stored
from engine.units import format_bytes

_MAX_OPEN_FILES = 12  # for each thread; macOS allows a process 256


def _changed(path: Path) -> StudioError:
    return StudioError(
        f"{path}: changed while it was being read. Wait until nothing writes to it, and try again."
    )


def check_unchanged(stamps: Mapping[Path, Stamp]) -> None:
    """Refuse a result whose inputs are no longer the files that it was planned from."""
    for path, stamp in stamps.items():
        with reading(path):
            if Stamp.of(path.stat()) != stamp:
                raise _changed(path)


def read_ahead(stamps: Mapping[Path, Stamp]) -> dict[Path, bytes]:
    """Read whole files into memory."""
    needed, free = sum(s.size_bytes for s in stamps.values()), psutil.virtual_memory().available
    if needed > free:
        raise StudioError(
            f"The inputs take {format_bytes(needed)}, and {format_bytes(free)} of memory is free. "
            "Leave out --no-lazy-load to stream them."
        )
    contents = {}
    for path in stamps:
        with reading(path):
            contents[path] = path.read_bytes()
    return contents


class Reader:
    """One thread's access to the inputs."""

    def __init__(self, in_memory: Mapping[Path, bytes]) -> None:
        self._in_memory = in_memory
        self._files: dict[Path, io.FileIO | io.BytesIO] = {}

    def read(self, path: Path, offset: int, into: Stored) -> None:
        """Fill a contiguous array with the bytes at `offset`."""
        rest = into.data.cast("B")
        with reading(path):
            file = self._files.get(path) or self._open(path)
            file.seek(offset)
            while rest:
                if not (count := file.readinto(rest)):
                    if path not in OUTLINES.get():
                        raise _changed(path)
                    # A planner is reading alphas, which shape no output. Nothing runs on outlines.
                    count, rest[:] = len(rest), b"?" * len(rest)
                rest = rest[count:]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _open(self, path: Path) -> io.FileIO | io.BytesIO:
        if len(self._files) == _MAX_OPEN_FILES:
            self.close()
        file = io.BytesIO(self._in_memory[path]) if path in self._in_memory else io.FileIO(path)
        self._files[path] = file
        return file
