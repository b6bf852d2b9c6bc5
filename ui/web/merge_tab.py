"""The Merge tab."""

import os
import re
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any, get_args

import gradio as gr
from gradio.components import Component
from pydantic import ValidationError

from engine.cwb.settings import Menu, load_menu
from engine.errors import StudioError, explain_invalid
from engine.files.publish import write_file
from engine.merge.executor import execute
from engine.merge.planner import plan_merge
from engine.merge.record import load_config
from engine.merge.request import MergeRequest
from engine.reports.document import describe_merge
from engine.reports.render import RENDERERS, to_html_fragment
from engine.reports.section import Section
from ui.web.fields import widget
from ui.web.results import Results

_OPTIONS = (
    "mismatch",
    "save_dtype",
    "override_dtype",
    "exclude",
    "discard",
    "glob",
    "names",
    "include_1d_diffs",
    "sweep",
    "force",
)


def _request(form: Mapping[str, Any], folder: Path) -> MergeRequest:
    name = form["output"].strip() or "merged"
    if re.search(r"[/\\:\x00-\x1f]", name) or name.startswith("."):
        raise StudioError(
            f"{name}: cannot name a result. Leave out slashes, colons and a first dot."
        )
    fields = {
        **form,
        "inputs": form["inputs"] or (),
        "output": str(folder / name),
        "config": load_config(Path(form["config"])) if form["config"] else None,
        "weight": (form["weight"] or "").replace(", ", " ").split(),
        "exclude": [form["exclude"] or ""],
        "discard": [form["discard"] or ""],
    }
    try:
        return MergeRequest.model_validate(fields)
    except ValidationError as error:
        raise StudioError(f"Check the form: {explain_invalid(error)}.") from error


def _merge(form: Mapping[str, Any], results: Results, progress: gr.Progress) -> str:
    folder = results.new_folder()
    try:
        plan = plan_merge(_request(form, folder))
        report = describe_merge(execute(plan, lambda p: progress(p.done / p.total, p.stage)))
        files = [plan.destination.path]
        for suffix, render in RENDERERS.items():
            files.append(folder / f"report{suffix}")
            write_file(files[-1], render(report).encode(), overwrite=False)
    except StudioError as error:
        message = str(error)
        for path in filter(None, [*(form["inputs"] or ()), form["config"], folder / "result"]):
            message = message.replace(f"{Path(path).parent}{os.sep}", "")
        return to_html_fragment([Section("Not merged", [message])])
    links = (f'<a href="{results.link(path)}" download>{escape(path.name)}</a>' for path in files)
    return f'<p class="downloads">{"".join(links)}</p>{to_html_fragment(report.sections)}'


def build(results: Results) -> None:
    choices = [("The default for these inputs", "")] + [
        (f"{name} ({menu})", name) for menu in get_args(Menu) for name in load_menu(menu)
    ]
    form: dict[str, Component] = {}
    with gr.Row():
        with gr.Column(scale=2):
            form["inputs"] = gr.File(
                label="2 to 8 models, LoRAs or embeddings; the first is Model A",
                file_count="multiple",
                allow_reordering=True,
                elem_id="inputs",
            )
            form["preset"] = gr.Dropdown(choices, value="", label="Preset")
            form["output"] = gr.Textbox("merged", label="Name of the result")
            with gr.Accordion("More options", open=False):
                form["weight"] = gr.Textbox(
                    label="Weights", placeholder="Equal, or such as 0.7 0.3"
                )
                form |= {name: widget(MergeRequest, name) for name in _OPTIONS}
                form["config"] = gr.File(
                    label="Custom configuration; replaces the preset", height=140
                )
            button = gr.Button("Merge", variant="primary", elem_id="merge")
        with gr.Column(scale=3):
            outcome = gr.HTML("<p>The result and its report appear here.</p>", elem_id="outcome")

    def run(progress: gr.Progress = gr.Progress(), *values: Any) -> str:  # noqa: B008 (Gradio's way)
        return _merge(dict(zip(form, values, strict=True)), results, progress)

    button.click(run, list(form.values()), outcome, api_visibility="undocumented")
