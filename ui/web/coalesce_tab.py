"""The Coalesce embeddings tab."""

import gradio as gr

from engine.operations.coalesce.request import COALESCING_PRESET
from ui.web.blend_settings import BlendSettings
from ui.web.merge_tab import add_blend_options, pick_in_order
from ui.web.page import Page
from ui.web.workbench import Workbench, example_inputs

_EXAMPLE = {"inputs": example_inputs("embedding"), "output": "synthetic_short"}


def build(page: Page, tab: gr.Tab) -> None:
    hint = "Add an embedding to shorten, by joining its similar rows. Several are merged first."
    bench = Workbench(page, tab, "coalesce", hint)
    with bench.controls():
        pick_in_order(bench, "Embeddings", ["embeddings"])
        bench.examples({"Synthetic embedding": _EXAMPLE})
        bench.form.row("target", "threshold", "window")
        bench.name_and_start("coalesced", "Coalesce")
        settings = BlendSettings(page, bench.form, "embedding", COALESCING_PRESET)
        with gr.Accordion("Vision boundaries", open=False):
            bench.form.add("vision_boundaries", "boundary_threshold")
            bench.pick("boundary_reference", "Boundary reference", categories=["embeddings"])
        add_blend_options(bench)
        bench.form.add("force", "stream")
        settings.wire_loading(bench.check)
