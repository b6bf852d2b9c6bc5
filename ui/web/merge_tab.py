"""The Merge tab."""

from functools import partial
from typing import Any

import gradio as gr
from gradio.blocks import Block
from pydantic_core import from_json

from engine.jobs.paths import CATEGORIES
from engine.jobs.spec import Check
from engine.methods.choice import WEIGHTS, MethodChoice, takes
from engine.methods.cwb.method import CwbMethod
from engine.methods.protocol import InputKind, Method
from engine.methods.registry import methods_for
from engine.operations.merge.planner import input_kind
from ui.web.blend_settings import BlendSettings
from ui.web.operation_tab import OperationTab, example_inputs
from ui.web.page import Page, Updates, Visit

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
_STRENGTH_HELP = "One for each LoRA, in order; may be negative or 0."
_PATTERN_HELP = "lora_te=0 leaves text encoders out, and PATTERN=1,0.5 gives each LoRA its own."


def pick_in_order(tab: OperationTab, label: str, categories: list[str]) -> None:
    info = "The first is Model A. Choose from the list, or type hf://owner/repo/file and Enter."
    inputs = tab.pick("inputs", label, info, categories=categories, multiple=True)
    rotate = gr.Button("Make the next one Model A", size="sm", visible=False)
    rotate.click(None, inputs, inputs, js="(all) => [[...all.slice(1), ...all.slice(0, 1)]]")
    tab.page.on(
        [inputs.change],  # type: ignore[attr-defined]
        lambda visit: {rotate: gr.update(visible=len(visit[inputs] or ()) > 1)},
        [inputs],
        [rotate],
        queue=False,
        trigger_mode="always_last",
    )


def add_blend_options(tab: OperationTab) -> None:
    with gr.Accordion("Weights and layers", open=False):
        info = "Each input's prior, in order. 0 removes it."
        tab.form.add("weight", info=info, placeholder="Equal, or such as 0.7 0.3")
        if "blocks" in tab.form.fields:
            tab.form.row("blocks", "weight_for")
        tab.form.add("mismatch")
        tab.form.row("exclude", "discard")
        tab.form.add("glob")
    with gr.Accordion("Precision", open=False):
        tab.form.add("save_dtype", "override_dtype")
        if "dequantize" in tab.form.fields:
            tab.form.add("dequantize")


def _look(tab: OperationTab, visit: Visit, options: dict[str, Any]) -> Check | None:
    if len(options["inputs"]) != 1:
        return tab.look_at_all(visit, options)
    found = Check(**tab.page.ask_about(visit, "inspect", options["inputs"][0] or ""))
    return found.model_copy(update={"headline": "This is Model A. Add at least one more."})


def _parse_grid(text: str | None) -> Any:
    """What is not JSON stays text, which the request refuses if it takes a grid at all."""
    try:
        return from_json((text or "").strip() or "null")
    except ValueError:
        return text


def _method_choices(kind: InputKind) -> dict[str, Any]:
    methods = methods_for(kind)
    return {
        "choices": [(f"{methods[0].name} (default)", "auto"), *(m.name for m in methods[1:])],
        "info": " ".join(f"{method.name} {method.purpose}." for method in methods),
        "visible": len(methods) > 1,
    }


def _chosen_method(kind: InputKind, name: str) -> type[Method]:
    methods = methods_for(kind)
    return next((method for method in methods if method.name == name), methods[0])


def _build_blending(page: Page, container: gr.Tab, outer: gr.Tab) -> None:
    hint = "Add 2 to 8 checkpoints, diffusion models, text encoders, LoRAs or embeddings."
    tab = OperationTab(page, container, "merge", hint)
    form = tab.form
    tab.entered += [outer.select, page.loaded]
    of_methods = [name for name in MethodChoice.option_fields() if name != "method"]
    with tab.controls():
        pick_in_order(tab, "Models to merge", list(CATEGORIES.values()))
        tab.examples(_EXAMPLES)
        kind_shown = gr.Textbox("dense", visible="hidden", container=False, elem_classes="unseen")
        form.reads.append(kind_shown)
        info = "This sets the names of its layers, which decide where it loads."
        label = "Where will you use the LoRA?"
        form.add("names", choices=_PROGRAMS, label=label, info=info, visible=False)
        form.add("method", **_method_choices("dense"))
        with gr.Row():
            style: dict[str, Any] = {"min_width": 180, "visible": False}
            form.add("strength", info=_STRENGTH_HELP, placeholder="Such as 1 0.6", **style)
            form.add("rank", placeholder="The sum of the ranks", **style)
        with gr.Column() as base_column:
            tab.pick("base", "Base model", categories=list(CATEGORIES.values()))
        tab.name_and_start("merged", "Merge")
        settings = BlendSettings(page, form, "dense")
        with gr.Accordion("Options of the method", open=False, visible=False) as folded:
            in_view = form.names
            form.add("strength_for", info=_PATTERN_HELP)
            info = "Lists of the values to sweep, as JSON."
            grid = gr.Textbox(label="Sweep grid", info=info, placeholder='{"power_alpha": [1, 2]}')
            form.bind("sweep_grid", grid, _parse_grid)
            form.add(*(name for name in of_methods if name not in form.names))
        add_blend_options(tab)
        with gr.Accordion("Checks and machine", open=False):
            form.add("kind", "force", "stream", "device", "force_clear_cache")
            if not page.service.deployment.shared:
                form.add("lazy_load")
        settings.wire_loading(tab.check)
        method_control, names_control = form.controls["method"], form.controls["names"]
        optional: dict[str, Block] = {
            n: form.controls[n] for n in (*of_methods, WEIGHTS) if n in form.controls
        }

        optional["base"] = base_column

        def read(visit: Visit) -> dict[str, Any]:
            """Without the values of controls that are hidden."""
            method = _chosen_method(visit[kind_shown], visit[method_control])
            unused = [name for name in (*of_methods, WEIGHTS) if not takes(method, name)]
            if visit[kind_shown] != "lora":
                unused.append("names")
            if visit[kind_shown] != "dense":
                unused.append("base")
            return {name: value for name, value in form.read(visit).items() if name not in unused}

        def react(visit: Visit, found: Check) -> Updates:
            kind = input_kind(found.kind) if found.kind else visit[kind_shown]
            method = _chosen_method(kind, visit[method_control])
            shown = {control: takes(method, name) for name, control in optional.items()}
            shown[names_control] = kind == "lora"
            shown[base_column] &= kind == "dense"
            updates: Updates = {part: gr.update(visible=visible) for part, visible in shown.items()}
            updates[folded] = gr.update(visible=bool(method.model_fields.keys() - in_view))
            updates[settings.column] = gr.update(visible=issubclass(method, CwbMethod))
            if kind != visit[kind_shown]:
                updates[kind_shown] = kind
                updates[method_control] = gr.update(value="auto", **_method_choices(kind))
            if issubclass(method, CwbMethod):
                updates |= settings.follow(visit, method.menu_for(kind))
            return updates

        tab.read, tab.look, tab.react = read, partial(_look, tab), react
        tab.reacting = [kind_shown, method_control, names_control, folded, settings.column]
        tab.reacting += [*optional.values(), *settings.outputs]


def _build_baking(page: Page, container: gr.Tab, outer: gr.Tab) -> None:
    tab = OperationTab(
        page, container, "bake", "Add a model, and then the LoRAs to add to its weights."
    )
    tab.look = partial(_look, tab)
    tab.entered.append(outer.select)
    with tab.controls():
        pick_in_order(tab, "The model, then its LoRAs", list(CATEGORIES.values()))
        tab.examples({"Synthetic model and LoRA": _BAKE_EXAMPLE})
        tab.form.add("strength", info=_STRENGTH_HELP, placeholder="Such as 1 0.6")
        tab.name_and_start("baked", "Bake")
        with gr.Accordion("More options", open=False):
            tab.form.add("strength_for", info=_PATTERN_HELP)
            tab.form.add(
                "blocks", "glob", "expert", "save_dtype", "rounding", "dequantize", "force"
            )
            tab.form.add("stream")


def build(page: Page, container: gr.Tab) -> None:
    with gr.Tab("Blend") as blending:
        _build_blending(page, blending, container)
    with gr.Tab("Bake LoRAs into a model") as baking:
        _build_baking(page, baking, container)
