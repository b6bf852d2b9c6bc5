"""The EditAnything tab."""

from functools import partial
from typing import Any

import gradio as gr

from editanything.knobs import Knobs
from engine.files.references import is_on_hub, parse_location
from engine.jobs.spec import Check, parse
from engine.reports.render import fill
from ui.operations import OPERATIONS
from ui.web.fields import Form
from ui.web.operation_tab import OperationTab
from ui.web.page import Page, Updates, Visit, note
from ui.web.picker import clean

_HINTS = (
    "Add: the subject in detail, its place and surroundings, in 15 to 30 words. "
    "Replace: the old subject and its place, then “with” and the new one. "
    "Remove: just the object. Style: “Convert the video into a ... style.”"
)
_PREVIEWED = ("guide", "reference", "resize_mode", "width", "height")


def _preview(page: Page, form: Form, target: gr.HTML, visit: Visit) -> Updates:
    values = {name: visit[form.controls[name]] or None for name in _PREVIEWED}
    guide, reference = (clean(values.pop(name)) for name in ("guide", "reference"))
    if not reference:
        return {target: ""}
    if any(is_on_hub(parse_location(name)) for name in (guide, reference) if name):
        return {target: note("There is no preview with a file from the Hub.", "hint")}
    rest = {"guide": guide or "", "prompt": "-", "output": "-"}
    request = parse(OPERATIONS["edit"], values | rest)
    shape = request.model_dump(include=set(values))
    located = guide and str(page.service.locate(visit.visitor, parse_location(guide)))
    picture = page.ask_about(visit, "preview", reference, guide=located, **shape)
    return {target: fill("preview.html", picture=picture)}


def _hardware(page: Page, target: gr.HTML, _: Visit) -> Updates:
    lacking = page.service.notice("gpu")
    if "model" in page.service.context.default_inputs("edit") and lacking.startswith("LTX-2.3"):
        lacking = ""
    return {target: note(lacking, "warning")}


def _look(tab: OperationTab, visit: Visit, options: dict[str, Any]) -> Check | None:
    # How the model will be placed is known only where it runs.
    found = tab.look_at_all(visit, options)
    return found and found.model_copy(update={"sections": []})


def _add_knobs(page: Page, form: Form) -> None:
    names = list(Knobs.model_fields)
    with gr.Accordion("Knobs", open=False):
        reset = gr.Button("Reset to the training values", size="sm")
        for start in range(0, len(names), 2):
            form.row(*names[start : start + 2])
    values: Updates = {form.controls[name]: form.default(name) for name in names}
    page.on([reset.click], lambda _: dict(values), [], values, queue=False)


def build(page: Page, container: gr.Tab) -> None:
    hardware = gr.HTML(padding=False, elem_id="hardware", elem_classes="optional")
    hint = "Add a video and say what to change. A reference picture shows what to put in."
    tab = OperationTab(page, container, "edit", hint)
    form, tab.look = tab.form, partial(_look, tab)
    with tab.controls():
        tab.pick("guide", "Guide video", suffix=".mp4")
        example = "Add a grey cat asleep on the left armrest of the sofa, in the lamp's warm light"
        form.add("prompt", lines=2, placeholder=example, info=_HINTS)
        tab.pick("reference", "Reference picture (optional)", suffix=".png")
        preview = gr.HTML(padding=False, elem_id="preview", elem_classes="optional")
        form.add("resize_mode")
        tab.name_and_start("edited", "Edit")
        with gr.Accordion("Size and sampling", open=False):
            form.row("width", "height")
            form.row("frames", "seed")
            form.add("sampling")
            form.row("steps", "guidance_scale")
            form.row("stg_scale", "guidance_rescale")
            form.add("negative_prompt")
        _add_knobs(page, form)
        with gr.Accordion("Model and LoRA", open=False):
            if not page.service.deployment.shared:
                form.add("model", placeholder="hf://owner/repo, or a folder's full path")
            tab.pick("lora", "LoRA", categories=["loras"])
            tab.pick("module", "Module", categories=["loras"])
            form.add("force")
        with gr.Accordion("Memory", open=False):
            form.add("device", "storage", "offload")
            form.row("tile_frames", "tile_overlap")
    controls: list[Any] = [form.controls[name] for name in _PREVIEWED]
    changes, show = [c.change for c in controls], partial(_preview, page, form, preview)
    page.on(changes, show, controls, [], errors=preview, trigger_mode="always_last")
    page.on(tab.entered, partial(_hardware, page, hardware), [], [hardware], queue=False)
