"""Reading byte ranges of inputs into buffers that the caller reuses."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import psutil

from engine.errors import StudioError
from engine.files.source import (
    InputPath,
    MemorySource,
    Range,
    Source,
    Stamp,
    changed_error,
    open_source,
)
from engine.files.stream import Stream
from engine.numerics.arrays import Stored
from engine.units import format_bytes

_MAX_OPEN_FILES = 12  # for each thread; macOS allows a process 256
_SCATTERED_GAP_BYTES = 1 << 18  # cheaper to receive than another request is to make


def check_unchanged(stamps: Mapping[InputPath, Stamp]) -> None:
    """Refuse a result whose inputs are no longer the files that it was planned from."""
    for path, stamp in stamps.items():
        if Stamp.of(path) != stamp:
            raise changed_error(path)


def read_whole(stamps: Mapping[InputPath, Stamp]) -> dict[InputPath, Source]:
    """Read files into memory."""
    needed, free = sum(s.size_bytes for s in stamps.values()), psutil.virtual_memory().available
    if needed > free:
        raise StudioError(
            f"The inputs take {format_bytes(needed)}, and {format_bytes(free)} of memory is free. "
            "Leave out --no-lazy-load to stream them."
        )
    sources: dict[InputPath, Source] = {}
    for path, stamp in stamps.items():
        content = bytearray(stamp.size_bytes)
        with open_source(path) as source:
            source.read(0, memoryview(content))
        sources[path] = MemorySource(content)
    return sources


class Reader:
    """One thread's access to the inputs. Files that are not among `sources` are opened."""

    def __init__(self, sources: Mapping[InputPath, Source]) -> None:
        self._given = dict(sources)
        self._opened: dict[InputPath, Source] = {}
        self._files, self._streams = ExitStack(), ExitStack()

    def expect(self, ranges: Iterable[Range]) -> None:
        """Name many small ranges ahead of reading them, so that the Hub is asked in parallel."""
        stream = Stream(([item] for item in ranges), _SCATTERED_GAP_BYTES)
        self._streams.callback(stream.close)
        self._given |= stream.sources

    def read(self, path: InputPath, offset: int, into: Stored) -> None:
        """Fill a contiguous array with the bytes at `offset`."""
        source = self._opened.get(path) or self._given.get(path) or self._open(path)
        source.read(offset, into.data.cast("B"))

    def close(self) -> None:
        self._files.close()
        self._streams.close()

    def _open(self, path: InputPath) -> Source:
        if len(self._opened) == _MAX_OPEN_FILES:
            self._files.close()
            self._opened.clear()
        source = self._opened[path] = self._files.enter_context(open_source(path))
        return source
