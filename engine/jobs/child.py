"""Work happens in child processes, which stay warm, can be killed, and die with their parent.

Parent and child exchange lines of JSON: a call, then progress, then a result or an error.
"""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from engine.errors import OUT_OF_MEMORY, CancelledError, StudioError, writing
from engine.progress import Pace, Progress, Watcher

Message = dict[str, Any]
Handler = Callable[[Any, Watcher], Any]
# Given the latest progress as words and a share. It stops the call by raising `StudioError`.
Follower = Callable[[str, float | None], None]

_TICK_S, _GRACE_S = 0.1, 3
# Names a child's folder for temporary files. Whichever side outlives the other removes it.
_SCRATCH = "CONSENSUS_CHILD_SCRATCH"


def _death(code: int) -> StudioError:
    if code == -9:
        return StudioError(
            "The job's process was killed, probably because memory ran out. "
            "Close other programs, and run it again."
        )
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return StudioError(f"The job's process ended unexpectedly ({cause}). Run it again.")


class Child:
    """The parent's side, for one thread. `module` calls `serve`, and starts at the first call."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._scratch = ""

    def call(self, name: str, argument: Any, follow: Follower) -> Any:
        """Run the child's handler of this name and return its result, or raise its error.

        If `follow` raises, the child is asked to stop, and is killed if it has not done so soon."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        self._tell({"call": name, "argument": argument})
        progress, reason, deadline = ("Starting", None), None, float("inf")
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                reply = self._replies.get(timeout=_TICK_S)
                if reply is None or "progress" not in reply:
                    return self._conclude(reply, reason)
                progress = reply["progress"]
            try:
                follow(*progress)
            except StudioError as error:
                if reason is None:
                    reason, deadline = error, time.monotonic() + _GRACE_S
                    self._tell({"cancel": True})
        return self._conclude(None, reason)

    def close(self) -> int:
        """Kill the process if it still runs, and return its exit status."""
        process, self._process = self._process, None
        if process is None or process.stdin is None:
            return 0
        process.kill()
        with suppress(OSError):
            process.stdin.close()
        code = process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return code

    def _conclude(self, reply: Message | None, reason: StudioError | None) -> Any:
        """`reply` is None if the child died or must be killed. `reason` is why we stopped it."""
        if reply is None:
            if self._process and not reason:
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_GRACE_S)
            code = self.close()
            raise reason or _death(code)
        if "result" in reply:
            return reply["result"]
        if reply.get("fault"):
            self.close()  # it may be in any state, and CUDA's errors are sticky
        raise reason or StudioError(reply["error"])

    def _start(self) -> None:
        self.close()
        self._replies = replies = queue.SimpleQueue[Message | None]()
        with writing(Path("The folder for temporary files")):
            self._scratch = tempfile.mkdtemp(prefix="consensus-")
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": paths, _SCRATCH: self._scratch},
            text=True,
            start_new_session=True,  # Ctrl-C is for the parent, which then stops it in order
        )

        def listen(stream: IO[str]) -> None:
            with stream, suppress(ValueError):  # a killed child may leave half a line
                for line in stream:
                    replies.put(json.loads(line))
            replies.put(None)

        threading.Thread(target=listen, args=[process.stdout], daemon=True).start()

    def _tell(self, message: Message) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # its death shows in the replies
                print(json.dumps(message), file=self._process.stdin, flush=True)


def watcher_for(follow: Follower) -> Watcher:
    """Pass a task's progress on to `follow`, at most ten times a second."""
    pace, due = Pace(), 0.0

    def watch(progress: Progress) -> None:
        nonlocal due
        text = pace.describe(progress)
        if time.monotonic() >= due or progress.done in {0, progress.total}:
            due = time.monotonic() + _TICK_S
            follow(text, progress.done / progress.total if progress.total else None)

    return watch


def answer(handler: Handler, argument: Any, watch: Watcher) -> Message:
    """Call a handler, and return its result or its error as a reply."""
    try:
        return {"result": handler(argument, watch)}
    except StudioError as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": OUT_OF_MEMORY, "fault": True}
    except Exception as error:  # noqa: BLE001 (the job must end, whatever went wrong)
        traceback.print_exc()
        text = f"Consensus Studio has a fault ({type(error).__name__}). Its log has the details."
        return {"error": text, "fault": True}


def serve(handlers: Mapping[str, Handler]) -> NoReturn:
    """In the child: answer calls one at a time, and exit when the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows has no sessions to keep Ctrl-C away
    tempfile.tempdir = scratch = os.environ.pop(_SCRATCH)
    # The pipes move aside, so that no library can print into them or wait on them.
    incoming, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: queue.SimpleQueue[Message] = queue.SimpleQueue()
    cancelled, sending = threading.Event(), threading.Lock()

    def listen() -> None:
        try:
            for message in map(json.loads, incoming):
                if "call" in message:
                    cancelled.clear()
                    calls.put(message)
                else:
                    cancelled.set()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(1)

    def send(reply: Message) -> None:
        with sending:
            print(json.dumps(reply), file=replies, flush=True)

    def follow(text: str, share: float | None) -> None:
        if cancelled.is_set():
            raise CancelledError("Cancelled.")
        send({"progress": [text, share]})

    threading.Thread(target=listen, daemon=True).start()
    while True:
        call = calls.get()
        send(answer(handlers[call["call"]], call["argument"], watcher_for(follow)))
