"""On ZeroGPU only a visitor's own request gets a GPU, for the length of one call, in a fork."""

from typing import Any

import spaces

from editanything.machine import assuming_room
from engine.errors import StudioError
from engine.jobs.child import Follower, Message, answer, watcher_for
from engine.jobs.spec import JobSpec, plan_job
from engine.jobs.worker import Runner
from engine.progress import Watcher, unwatched
from ui.child import HANDLERS
from ui.operations import OPERATIONS


def _download(spec: Any, watch: Watcher) -> None:
    """So that no time on the GPU is spent on it."""
    with assuming_room():
        plan_job(OPERATIONS, JobSpec(**spec), watch)


def _on_gpu(name: str, spec: Any) -> Message:
    return answer(HANDLERS[name], spec, unwatched)


def zero_gpu_runner(duration_s: int) -> Runner:
    """To be made before the app is launched, which is when `spaces` registers it."""
    on_gpu = spaces.GPU(duration=duration_s)(_on_gpu)

    def run(name: str, spec: Any, follow: Follower) -> Any:
        reply = answer(_download, spec, watcher_for(follow))
        follow("Waiting for a GPU, then working. This cannot be cancelled.", None)
        if "error" not in reply:
            try:
                reply = on_gpu(name, spec)
            except Exception as error:
                raise StudioError(f"ZeroGPU did not run the job: {error}") from error
        if "error" in reply:
            raise StudioError(reply["error"])
        return reply["result"]

    return run
