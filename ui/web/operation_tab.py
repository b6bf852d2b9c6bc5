"""What the tabs of all operations have in common: a form, its check from headers, and the job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import gradio as gr
from gradio.components import Component

from engine.jobs.spec import Check
from engine.reports.render import fill
from ui.operations import OPERATIONS
from ui.web.fields import Form
from ui.web.job_panel import JobPanel
from ui.web.page import Page, Trigger, Updates, Visit, in_page_words, is_refusal, note
from ui.web.picker import Picker, clean

_FOR_PEOPLE = {"Inputs", "LoRA", "Files", "Model"}  # the sections of a check that are not folded


def _shown(found: Check) -> str:
    if found.refusal:
        return note(found.refusal)
    shelf = f" It goes to {found.shelf}/ in the models folder." if found.shelf else ""
    return note(found.headline + shelf, "plan") + fill(
        "sections.html",
        warnings=map(in_page_words, found.warnings),
        sections=[],
        folded=found.sections,
        opened=_FOR_PEOPLE,
    )


class OperationTab:
    """A tab fills `controls()`, and may replace `read`, `look` and `react`."""

    def __init__(self, page: Page, container: gr.Tab, operation: str, hint: str) -> None:
        self.page, self._operation, self._hint = page, operation, note(hint, "hint")
        self.form = Form(OPERATIONS[operation].request_type)
        self.check = gr.HTML(self._hint, padding=False, elem_id=f"{operation}-check", render=False)
        self.entered: list[Trigger] = [container.select]
        self.read: Callable[[Visit], dict[str, Any]] = self.form.read
        self.look: Callable[[Visit, dict[str, Any]], Check | None] = self.look_at_all
        self.react: Callable[[Visit, Check], Updates] = lambda *_: {}
        self.reacting: list[Any] = []
        self._pickers: dict[str, Picker] = {}
        self._examples: list[tuple[gr.Button, Mapping[str, Any]]] = []

    @contextmanager
    def controls(self) -> Iterator[None]:
        with gr.Row():
            with gr.Column(scale=5, min_width=320):
                yield
            with gr.Column(scale=6, min_width=320):
                self.check.render()
                panel = JobPanel(self.page, self._operation, "")
        self._wire(panel)

    def pick(self, name: str, label: str, info: str | None = None, **options: Any) -> Component:
        info = info or self.form.fields[name].description or ""
        element = f"{self._operation}-{name}"
        picker = Picker(self.page, element, label, info, errors=self.check, **options)
        several = options.get("multiple")
        self._pickers[name] = picker
        self.form.bind(
            name, picker.choice, (lambda v: list(map(clean, v or ()))) if several else clean
        )
        return picker.choice

    def name_and_start(self, name: str, verb: str) -> None:
        shelving = self.page.service.paths.models and not self.page.service.deployment.shared
        into = shelving and self._operation != "edit"
        info = "In the models folder; group/name makes a subfolder." if into else None
        self.form.add("output", value=name, label="Name of the result", info=info)
        if into:
            self.form.add("overwrite")
        self._button = gr.Button(verb, variant="primary", elem_id=f"{self._operation}-start")

    def examples(self, examples: Mapping[str, Mapping[str, Any]]) -> None:
        with gr.Row(elem_classes="examples"):
            gr.HTML("Examples:", padding=False)
            for label, options in examples.items():
                self._examples.append((gr.Button(label, size="sm", min_width=60), options))

    def look_at_all(self, visit: Visit, options: dict[str, Any]) -> Check | None:
        """Nothing, until every input that is needed has been chosen."""
        needed = (name for name, f in self.form.fields.items() if f.is_required())
        if not all(options.get(name) for name in needed if name != "output"):
            return None
        return self.page.service.check(visit.visitor, self._operation, options)

    def _wire(self, panel: JobPanel) -> None:
        page, reads, job = self.page, self.form.reads, panel.job
        choices = [picker.choice for picker in self._pickers.values()]
        changes = [*self.form.changes, page.token.blur]
        page.on(
            changes,
            self._check,
            reads,
            self.reacting,
            errors=self.check,
            trigger_mode="always_last",
        )
        started = page.on(
            [self._button.click],
            partial(self._submit, panel),
            [*reads, self.check],
            panel.outputs,
            errors=self.check,
            scroll_to_output=True,
        )
        for button, options in self._examples:
            run = partial(self._run_example, panel, options)
            outputs = [*panel.outputs, *(self.form.controls[name] for name in options)]
            started += page.on([button.click], run, [self.check], outputs, errors=self.check)
        panel.start_after(started)
        resumed = page.on(self.entered, partial(self._resume, job), [job], [job], queue=False)
        panel.show_after(resumed)
        page.on([*self.entered, *panel.changed], self._refresh, choices, choices, queue=False)

    def _check(self, visit: Visit) -> Updates:
        found = self.look(visit, self.read(visit))
        if found is None:
            return {self.check: self._hint}
        return {self.check: _shown(found), **self.react(visit, found)}

    def _submit(self, panel: JobPanel, visit: Visit) -> Updates:
        options = self.read(visit)
        for name, field in self.form.fields.items():
            if field.is_required() and not options.get(name):
                return {self.check: note(f"“{self.form.controls[name].label}” is empty.")}
        return self._start(panel, visit, options)

    def _start(self, panel: JobPanel, visit: Visit, options: Mapping[str, Any]) -> Updates:
        service, updates = self.page.service, Updates()
        if is_refusal(visit[self.check]):  # such as of a full queue, which may be over
            updates[self.check] = _shown(service.check(visit.visitor, self._operation, options))
        return updates | panel.turn_to(service.submit(visit.visitor, self._operation, options).id)

    def _run_example(self, panel: JobPanel, options: Mapping[str, Any], visit: Visit) -> Updates:
        updates = self._start(panel, visit, options)
        for name, value in options.items():
            picker = self._pickers.get(name)
            if picker:
                updates |= picker.offering(visit.visitor, value)
            else:
                updates[self.form.controls[name]] = value
        return updates

    def _resume(self, job: gr.Textbox, visit: Visit) -> Updates:
        """After a reload, the tab shows its latest job again."""
        if visit[job]:
            return {}
        jobs = (status.job for status in self.page.service.jobs(visit.visitor, 100))
        latest = next((found.id for found in jobs if found.operation == self._operation), "")
        return {job: latest}

    def _refresh(self, visit: Visit) -> Updates:
        return {
            k: v for picker in self._pickers.values() for k, v in picker.refreshed(visit).items()
        }


def example_inputs(*names: str) -> Sequence[str]:
    return [f"example://synthetic_{name}.safetensors" for name in names]
