"""Reading files on the Hub without storing them: in large requests, in parallel, and ahead.

The ranges that a plan's steps will read are gathered into blocks of one request each, and fetched
in the order of their use. A block that has been read is kept until its last step is over, or until
the room is needed, so a step can read a tensor twice. Whatever is not held is fetched again.
"""

import mmap
import threading
from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool

from engine.errors import CancelledError
from engine.files.hub import HubPath
from engine.files.source import InputPath, Range, Source

BLOCK_BYTES = 16 << 20
AHEAD_BYTES = 96 << 20  # of blocks that are not read yet
KEPT_BYTES = 256 << 20  # of blocks that are
_MOST_AHEAD, _CONNECTIONS, _POLL_S = 32, 8, 0.1
_GAP_BYTES = 4096  # such as the alpha between two layers of a LoRA
_WITHIN_STEP = 3  # blocks ahead of a reader that has left the common order


@dataclass(slots=True, eq=False)
class _Block:
    """`due` is the count of bytes that the plan reads before it needs this block."""

    path: HubPath
    start: int
    stop: int
    due: int
    first_step: int
    last_step: int
    rank: int = 0  # in the order of use
    requested: bool = False

    @property
    def size_bytes(self) -> int:
        return self.stop - self.start

    def fetch(self, cancelled: threading.Event) -> memoryview:
        # Mapped, so that it goes back to the system: each thread's allocator would keep its own.
        content = memoryview(mmap.mmap(-1, self.size_bytes))
        self.path.fetch(self.start, content, cancelled)
        return content

    def absorb(self, other: "_Block", gap_bytes: int) -> bool:
        """Take in a block that follows in the file, if it is near, and needed at about one time."""
        repeats = other.stop <= self.stop
        is_near = other.start - self.stop <= gap_bytes and abs(other.due - self.due) <= AHEAD_BYTES
        if not (repeats or (is_near and other.stop - self.start <= BLOCK_BYTES)):
            return False
        self.stop, self.due = max(self.stop, other.stop), min(self.due, other.due)
        self.first_step = min(self.first_step, other.first_step)
        self.last_step = max(self.last_step, other.last_step)
        return True


def _gather(steps: Iterable[Iterable[Range]], gap_bytes: int) -> dict[HubPath, list[_Block]]:
    """The blocks of each file that is on the Hub alone, by their offsets."""
    pieces: dict[HubPath, list[_Block]] = {}
    before = 0
    for number, ranges in enumerate(steps):
        remote = [(p, at, n) for p, at, n in ranges if isinstance(p, HubPath) and not p.cached]
        step_bytes = sum(count for _, _, count in remote)
        for path, offset, count in remote:
            for start in range(0, count, BLOCK_BYTES):
                stop = min(start + BLOCK_BYTES, count)
                due = before + step_bytes * start // count  # a step reads its tensors side by side
                piece = _Block(path, offset + start, offset + stop, due, number, number)
                pieces.setdefault(path, []).append(piece)
        before += step_bytes
    blocks: dict[HubPath, list[_Block]] = {path: [] for path in pieces}
    for path, joined in blocks.items():
        for piece in sorted(pieces[path], key=lambda piece: piece.start):
            if not (joined and joined[-1].absorb(piece, gap_bytes)):
                joined.append(piece)
    return blocks


class Stream:
    """Fetches the ranges of each of `steps`. Any thread may read them through `sources`.

    Two ranges with up to `gap_bytes` between them may share a request."""

    def __init__(self, steps: Iterable[Iterable[Range]], gap_bytes: int = _GAP_BYTES) -> None:
        files = _gather(steps, gap_bytes)
        self.sources: dict[InputPath, Source] = {
            path: _StreamedSource(self, path, blocks) for path, blocks in files.items()
        }
        self._order = sorted((b for blocks in files.values() for b in blocks), key=lambda b: b.due)
        for rank, block in enumerate(self._order):
            block.rank = rank
        self._waiting = deque(self._order)
        self._ahead: dict[_Block, AsyncResult[memoryview]] = {}
        self._kept: OrderedDict[_Block, AsyncResult[memoryview]] = OrderedDict()
        self._lock, self._closed, self._step = threading.Lock(), threading.Event(), 0
        # Its threads are daemons, so that a wait for the Hub's limit does not hold up Ctrl-C.
        self._pool = ThreadPool(_CONNECTIONS) if files else None
        self._fetch_ahead()

    def reached(self, step: int) -> None:
        """Let go of what only the steps before this one read."""
        with self._lock:
            if step > self._step:
                self._step = step
                for held in (self._ahead, self._kept):
                    for block in [block for block in held if block.last_step < step]:
                        del held[block]
                self._fetch_ahead()

    def content(self, block: _Block) -> memoryview:
        """Wait for a block's bytes."""
        with self._lock:
            if block not in self._kept:
                is_ahead = block in self._ahead
                self._kept[block] = self._ahead.pop(block) if is_ahead else self._request(block)
                while sum(kept.size_bytes for kept in self._kept) > KEPT_BYTES:
                    self._kept.popitem(last=False)
                self._fetch_after(block)
                self._fetch_ahead()
            self._kept.move_to_end(block)
            result = self._kept[block]
        while not result.ready():
            if self._closed.is_set():
                raise CancelledError("Cancelled.")
            result.wait(_POLL_S)
        return result.get()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._ahead.clear()
            self._kept.clear()
        if self._pool:
            self._pool.terminate()

    def _request(self, block: _Block) -> "AsyncResult[memoryview]":
        if self._closed.is_set() or self._pool is None:
            raise CancelledError("Cancelled.")
        block.requested = True
        return self._pool.apply_async(block.fetch, [self._closed])

    def _has_room(self, most_bytes: int) -> bool:
        held_bytes = sum(block.size_bytes for block in self._ahead)
        return len(self._ahead) < _MOST_AHEAD and held_bytes < most_bytes

    def _fetch_ahead(self) -> None:
        while self._waiting and self._has_room(AHEAD_BYTES):
            block = self._waiting.popleft()
            if not block.requested and block.last_step >= self._step:
                self._ahead[block] = self._request(block)

    def _fetch_after(self, current: _Block) -> None:
        """Keep ahead of a second pass too, over a step that is too large to be kept."""
        for block in self._order[current.rank + 1 :][:_WITHIN_STEP]:
            is_wanted = block.first_step == current.first_step
            is_held = block in self._ahead or block in self._kept
            if is_wanted and not is_held and self._has_room(AHEAD_BYTES + 2 * BLOCK_BYTES):
                self._ahead[block] = self._request(block)


@dataclass(frozen=True)
class _StreamedSource:
    stream: Stream
    path: HubPath
    blocks: list[_Block]

    def read(self, offset: int, into: memoryview) -> None:
        while into:
            index = bisect_right(self.blocks, offset, key=lambda block: block.start) - 1
            block = self.blocks[index]
            if not block.start <= offset < block.stop:  # no step has named it
                self.path.read(offset, into)
                return
            count, first = min(len(into), block.stop - offset), offset - block.start
            into[:count] = self.stream.content(block)[first : first + count]
            offset, into = offset + count, into[count:]
