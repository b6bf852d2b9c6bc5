"""The Coalesce embeddings tab."""

import gradio as gr

from engine.operations.coalesce.request import COALESCING_PRESET
from ui.web.blend_settings import BlendSettings
from ui.web.merge_tab import add_blend_options, pick_in_order
from ui.web.operation_tab import OperationTab, example_inputs
from ui.web.page import Page

_EXAMPLE = {"inputs": example_inputs("embedding"), "output": "synthetic_short"}


def build(page: Page, container: gr.Tab) -> None:
    hint = "Add an embedding to shorten, by joining its similar rows. Several are merged first."
    tab = OperationTab(page, container, "coalesce", hint)
    with tab.controls():
        pick_in_order(tab, "Embeddings", ["embeddings"])
        tab.examples({"Synthetic embedding": _EXAMPLE})
        tab.form.row("target", "threshold", "window")
        tab.name_and_start("coalesced", "Coalesce")
        settings = BlendSettings(page, tab.form, "embedding", COALESCING_PRESET)
        with gr.Accordion("Vision boundaries", open=False):
            tab.form.add("vision_boundaries", "boundary_threshold")
            tab.pick("boundary_reference", "Boundary reference", categories=["embeddings"])
        add_blend_options(tab)
        tab.form.add("force", "stream")
        settings.wire_loading(tab.check)
