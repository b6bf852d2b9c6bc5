"""The Merge tab."""

from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from engine.jobs.orders import Check
from engine.jobs.places import CATEGORIES
from engine.merge.planner import LORA_OPTIONS, menu_for
from ui.web.blend_settings import BlendSettings
from ui.web.page import Page, Updates, Visit
from ui.web.workbench import Workbench, example_inputs

_SMOL = "hf://HuggingFaceTB/SmolLM2-135M"
_EXAMPLES = {
    "Synthetic models": {
        "inputs": example_inputs("model_a", "model_b", "model_c"),
        "output": "synthetic_mix",
    },
    "Synthetic LoRAs": {
        "inputs": example_inputs("lora_a", "lora_b"),
        "output": "synthetic_lora_mix",
    },
    "Real: SmolLM2, 540 MB": {
        "inputs": [_SMOL, f"{_SMOL}-Instruct"],
        "output": "smollm2_mix",
    },
}
_PROGRAMS = [
    ("Not sure", "auto"),
    ("ComfyUI", "comfy"),
    ("A1111 or Forge", "kohya"),
    ("diffusers", "diffusers"),
    ("PEFT", "peft"),
]


def pick_in_order(bench: Workbench, label: str, categories: list[str]) -> None:
    info = "The first is Model A. Choose from the list, or type hf://owner/repo/file and Enter."
    inputs = bench.pick("inputs", label, info, categories=categories, multiple=True)
    rotate = gr.Button("Make the next one Model A", size="sm", visible=False)
    rotate.click(None, inputs, inputs, js="(all) => [[...all.slice(1), ...all.slice(0, 1)]]")
    bench.page.on(
        [inputs.change],  # type: ignore[attr-defined]
        lambda visit: {rotate: gr.update(visible=len(visit[inputs] or ()) > 1)},
        [inputs],
        [rotate],
        queue=False,
        trigger_mode="always_last",
    )


def add_blend_options(bench: Workbench) -> None:
    with gr.Accordion("Weights and layers", open=False):
        info = "Each input's prior, in order. 0 removes it."
        bench.form.add("weight", info=info, placeholder="Equal, or such as 0.7 0.3")
        bench.form.add("mismatch")
        bench.form.row("exclude", "discard")
        bench.form.add("glob")
    with gr.Accordion("Precision", open=False):
        bench.form.add("save_dtype", "override_dtype")


def _look(bench: Workbench, visit: Visit, options: dict[str, Any]) -> Check | None:
    if len(options["inputs"]) != 1:
        return bench.look_at_all(visit, options)
    found = Check(**bench.page.ask_about(visit, "inspect", options["inputs"][0] or ""))
    return found.model_copy(update={"headline": "This is Model A. Add at least one more."})


def _read_grid(page: Page, file: gr.File, visit: Visit) -> Any:
    if not visit[file]:
        return None
    [reference] = page.service.places.take_uploads([Path(visit[file])])
    return page.ask_about(visit, "sweep_grid", reference)


def build(page: Page, tab: gr.Tab) -> None:
    hint = "Add 2 to 8 checkpoints, diffusion models, text encoders, LoRAs or embeddings."
    bench = Workbench(page, tab, "merge", hint)
    form = bench.form
    with bench.controls():
        pick_in_order(bench, "Models to merge", list(CATEGORIES.values()))
        bench.examples(_EXAMPLES)
        with gr.Column(visible=False) as program:
            info = "This sets the names of its layers, which decide where it loads."
            form.add("names", choices=_PROGRAMS, label="Where will you use the LoRA?", info=info)
        bench.name_and_start("merged", "Merge")
        settings = BlendSettings(page, form, "dense", bench.check)
        with gr.Accordion("LoRA options", open=False, visible=False) as for_loras:
            form.add("method", "include_1d_diffs", "sweep")
            grid = gr.File(label="Sweep grid: JSON or TOML with lists of values", height=110)
            form.derive("sweep_grid", [grid], partial(_read_grid, page, grid))
        add_blend_options(bench)
        with gr.Accordion("Checks and machine", open=False):
            form.add("kind", "force", "device", "force_clear_cache")
            if not page.service.deployment.shared:
                form.add("lazy_load")

        def read(visit: Visit) -> dict[str, Any]:
            unused = () if visit[settings.menu] == "lora" else LORA_OPTIONS
            return {name: value for name, value in form.read(visit).items() if name not in unused}

        def react(visit: Visit, found: Check) -> Updates:
            if found.kind is None:
                return {}
            visible = found.kind == "lora"
            shown: Updates = {part: gr.update(visible=visible) for part in (program, for_loras)}
            return shown | settings.follow(visit, menu_for(found.kind))

        bench.read, bench.look, bench.react = read, partial(_look, bench), react
        bench.reacting = [program, for_loras, *settings.outputs]
