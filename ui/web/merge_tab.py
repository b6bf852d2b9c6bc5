"""The Merge tab."""

from functools import partial
from typing import Any

import gradio as gr
from pydantic_core import from_json

from engine.jobs.orders import Check
from engine.jobs.places import CATEGORIES
from engine.operations.merge.planner import LORA_OPTIONS, menu_for
from engine.operations.request import METHOD_MENUS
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
_BAKE_EXAMPLE = {"inputs": example_inputs("model_a", "lora_a"), "output": "synthetic_baked"}
_METHOD_HELP = (
    "components blends the factors. delta blends the weight changes, which keeps more of LoRAs "
    "that were trained apart. stack adds them up, as loading them together does."
)
_STRENGTH_HELP = "One for each LoRA, in order; may be negative or 0."
_PATTERN_HELP = "lora_te=0 leaves text encoders out, and PATTERN=1,0.5 gives each LoRA its own."
_HIDDEN = {"components": ("strength", "rank"), "delta": (), "stack": ("preset", "config")}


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
        if "dequantize" in bench.form.model.model_fields:
            bench.form.add("dequantize")


def _look(bench: Workbench, visit: Visit, options: dict[str, Any]) -> Check | None:
    if len(options["inputs"]) != 1:
        return bench.look_at_all(visit, options)
    found = Check(**bench.page.ask_about(visit, "inspect", options["inputs"][0] or ""))
    return found.model_copy(update={"headline": "This is Model A. Add at least one more."})


def _parse_grid(text: str | None) -> Any:
    """What is not JSON stays text, which the request refuses if it takes a grid at all."""
    try:
        return from_json((text or "").strip() or "null")
    except ValueError:
        return text


def _build_blending(page: Page, tab: gr.Tab, outer: gr.Tab) -> None:
    hint = "Add 2 to 8 checkpoints, diffusion models, text encoders, LoRAs or embeddings."
    bench = Workbench(page, tab, "merge", hint)
    form = bench.form
    bench.entered += [outer.select, page.loaded]
    with bench.controls():
        pick_in_order(bench, "Models to merge", list(CATEGORIES.values()))
        bench.examples(_EXAMPLES)
        with gr.Column(visible=False) as choices:
            info = "This sets the names of its layers, which decide where it loads."
            form.add("names", choices=_PROGRAMS, label="Where will you use the LoRA?", info=info)
            form.add("method", info=_METHOD_HELP)
        with gr.Column(visible=False) as for_changes, gr.Row():
            form.add("strength", info=_STRENGTH_HELP, placeholder="Such as 1 0.6", min_width=180)
            form.add(
                "rank",
                info="Cut the result to this rank.",
                placeholder="The sum of the ranks",
                min_width=180,
            )
        bench.name_and_start("merged", "Merge")
        with gr.Column() as presets:
            settings = BlendSettings(page, form, "dense", bench.check)
        with gr.Accordion("LoRA options", open=False, visible=False) as for_loras:
            form.add("strength_for", info=f"For delta and stack. {_PATTERN_HELP}")
            form.add("include_1d_diffs", "sweep")
            info = "Lists of the values to sweep, as JSON."
            grid = gr.Textbox(label="Sweep grid", info=info, placeholder='{"power_alpha": [1, 2]}')
            form.bind("sweep_grid", grid, _parse_grid)
        add_blend_options(bench)
        with gr.Accordion("Checks and machine", open=False):
            form.add("kind", "force", "device", "force_clear_cache")
            if not page.service.deployment.shared:
                form.add("lazy_load")

        def read(visit: Visit) -> dict[str, Any]:
            """Without the values of controls that are hidden."""
            values = form.read(visit)
            is_lora = visit[settings.menu] in METHOD_MENUS.values()
            unused = _HIDDEN[values["method"]] if is_lora else LORA_OPTIONS
            return {name: value for name, value in values.items() if name not in unused}

        def react(visit: Visit, found: Check) -> Updates:
            menu = menu_for(found.kind) if found.kind else visit[settings.menu]
            is_lora, method = menu in METHOD_MENUS.values(), visit[form.controls["method"]]
            shown = {
                **dict.fromkeys((choices, for_loras), is_lora),
                for_changes: is_lora and method != "components",
                presets: not (is_lora and method == "stack"),
            }
            updates: Updates = {part: gr.update(visible=visible) for part, visible in shown.items()}
            return updates | settings.follow(
                visit, (METHOD_MENUS[method] or "lora") if is_lora else menu
            )

        bench.read, bench.look, bench.react = read, partial(_look, bench), react
        bench.reacting = [choices, for_changes, presets, for_loras, *settings.outputs]


def _build_baking(page: Page, tab: gr.Tab, outer: gr.Tab) -> None:
    bench = Workbench(page, tab, "bake", "Add a model, and then the LoRAs to add to its weights.")
    bench.look = partial(_look, bench)
    bench.entered.append(outer.select)
    with bench.controls():
        pick_in_order(bench, "The model, then its LoRAs", list(CATEGORIES.values()))
        bench.examples({"Synthetic model and LoRA": _BAKE_EXAMPLE})
        bench.form.add("strength", info=_STRENGTH_HELP, placeholder="Such as 1 0.6")
        bench.name_and_start("baked", "Bake")
        with gr.Accordion("More options", open=False):
            bench.form.add("strength_for", info=_PATTERN_HELP)
            bench.form.add("glob", "save_dtype", "dequantize", "force")


def build(page: Page, tab: gr.Tab) -> None:
    with gr.Tab("Blend") as blending:
        _build_blending(page, blending, tab)
    with gr.Tab("Bake LoRAs into a model") as baking:
        _build_baking(page, baking, tab)
