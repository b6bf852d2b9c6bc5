"""The Split LoRA tab."""

import gradio as gr

from ui.web.page import Page
from ui.web.workbench import Workbench, example_inputs

_EXAMPLE = {"checkpoint": example_inputs("edit_anything")[0], "output": "synthetic_halves"}


def build(page: Page, tab: gr.Tab) -> None:
    hint = (
        "Add an EditAnything checkpoint. It becomes a standard LoRA, which any loader takes, and "
        "the module, with the layers that loaders would drop."
    )
    bench = Workbench(page, tab, "split", hint)
    with bench.controls():
        info = "Upload it, choose from the list, or type hf://owner/repo/file and Enter."
        bench.pick("checkpoint", "Unsplit checkpoint", info, categories=["loras"])
        bench.form.add("stream")
        bench.examples({"Synthetic checkpoint": _EXAMPLE})
        bench.name_and_start("halves", "Split")
