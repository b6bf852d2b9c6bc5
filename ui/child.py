"""The process in which the app's jobs and checks run. It imports no Gradio."""

import base64
import io
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from editanything.contents import inspect_file
from editanything.machine import assuming_room, probe
from editanything.placement import LTX_2_3, require_room
from engine.errors import StudioError
from engine.execution.devices import collect_rarely
from engine.files.hub import HubClient
from engine.files.references import parse_location
from engine.files.source import resolve
from engine.jobs.child import Handler, serve
from engine.jobs.spec import Check, JobSpec, check_job, execute_job
from engine.operations.configuration import load_config, load_recipe
from engine.operations.merge.request import MergeRequest
from engine.progress import Watcher
from engine.reports.render import to_page
from ui.examples import write_example
from ui.operations import OPERATIONS

_PREVIEW_PIXELS = 480


def _check(spec: Any, _: Watcher) -> Any:
    with assuming_room():
        return check_job(OPERATIONS, JobSpec(**spec)).model_dump(mode="json")


def _run(spec: Any, watch: Watcher) -> Any:
    return execute_job(OPERATIONS, JobSpec(**spec), watch).model_dump(mode="json")


def _inspect(question: Any, _: Watcher) -> Any:
    found = inspect_file(resolve(parse_location(question["path"]), HubClient(question["token"])))
    return Check(kind=found.kind, sections=found.sections()[:1]).model_dump(mode="json")


def _recipe(question: Any, _: Watcher) -> Any:
    location = resolve(parse_location(question["path"]), HubClient(question["token"]))
    return load_recipe(location).model_dump(mode="json")


def _preview(question: Any, _: Watcher) -> str:
    """The reference as the model will see it, as PNG in Base64."""
    import numpy as np
    from PIL import Image

    from editanything.clip import choose_size
    from editanything.media.guide import open_guide
    from editanything.media.images import load_reference

    guide = open_guide(Path(question["guide"]), 1) if question["guide"] else None
    shown = (guide.width, guide.height) if guide else (1280, 720)
    size = choose_size(shown, question["width"], question["height"])
    pixels = load_reference(Path(question["path"]), *size, question["resize_mode"])
    image, file = Image.fromarray(np.uint8(pixels * 255 + 0.5)), io.BytesIO()
    image.thumbnail((_PREVIEW_PIXELS, _PREVIEW_PIXELS))
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _warm_up(role: str, watch: Watcher) -> str:
    """Load what a child needs to "check", or for a queue. Returns what this machine lacks."""
    if role == "gpu":
        machine = probe("auto")
        try:
            require_room("LTX-2.3", LTX_2_3, machine)
        except StudioError as error:
            return str(error)
        return "" if machine.device == "cuda" else "There is no GPU, so a short clip takes hours."
    with suppress(StudioError), tempfile.TemporaryDirectory(prefix="consensus-") as folder:
        for kind in ("model", "lora"):
            names = (f"synthetic_{kind}_{letter}.safetensors" for letter in "ab")
            inputs = [write_example(Path(folder), name) for name in names]
            request = MergeRequest.model_validate({"inputs": inputs, "output": f"{folder}/{kind}"})
            task = OPERATIONS["merge"].plan(request, HubClient(), watch)
            if role == "cpu":
                to_page(task.run(watch))
    return ""


HANDLERS: dict[str, Handler] = {
    "check": _check,
    "run": _run,
    "inspect": _inspect,
    "recipe": _recipe,
    "preview": _preview,
    "warm_up": _warm_up,
    "config": lambda question, _: to_jsonable_python(load_config(Path(question["path"]))),
}

if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(5)  # pages answer while a merge has every core
    collect_rarely()
    serve(HANDLERS)
