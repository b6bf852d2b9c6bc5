"""The Split LoRA tab."""

import gradio as gr

from ui.web.operation_tab import OperationTab, example_inputs
from ui.web.page import Page

_EXAMPLE = {"checkpoint": example_inputs("edit_anything")[0], "output": "synthetic_halves"}


def build(page: Page, container: gr.Tab) -> None:
    hint = (
        "Add an EditAnything checkpoint. It becomes a standard LoRA, which any loader takes, and "
        "the module, with the layers that loaders would drop."
    )
    tab = OperationTab(page, container, "split", hint)
    with tab.controls():
        info = "Upload it, choose from the list, or type hf://owner/repo/file and Enter."
        tab.pick("checkpoint", "Unsplit checkpoint", info, categories=["loras"])
        tab.form.add("stream")
        tab.examples({"Synthetic checkpoint": _EXAMPLE})
        tab.name_and_start("halves", "Split")
