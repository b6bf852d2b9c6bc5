"""Follows one job: its progress, then its files and report, and what can be done with it."""

from collections.abc import Sequence

import gradio as gr

from engine.jobs.record import Status
from engine.operations.push import PushRequest
from ui.web import job_view
from ui.web.fields import Form
from ui.web.page import Page, Trigger, Updates, Visit, note

_POLL_S = 0.4


class JobPanel:
    """After `turn_to`, pass the trigger to `show_after`, or to `start_after` for a new job."""

    def __init__(self, page: Page, name: str, empty: str) -> None:
        self._page, self._service, self._empty = page, page.service, note(empty, "hint")
        self.job = gr.Textbox(visible=False)
        self._ended = gr.Textbox(visible="hidden")
        self._timer = gr.Timer(_POLL_S, active=False)
        self._push = Form(PushRequest)
        with gr.Column(elem_id=f"{name}-job", elem_classes="job-panel"):
            self._card = gr.HTML(self._empty, padding=False)
            with gr.Row(elem_classes="actions"):
                self._cancel, self._again, self._delete = (
                    gr.Button(text, size="sm", scale=0, min_width=100, visible=False)
                    for text in ("Cancel", "Run again", "Delete")
                )
            self._error = gr.HTML(padding=False, elem_classes="optional")
            with gr.Accordion("Push to the Hub", open=False, visible=False) as self._sharing:
                self._push.add("output", label="Repository", placeholder="owner/name")
                self._push.row("public", "overwrite")
                push = gr.Button("Push", size="md")
            self._report = gr.HTML(padding=False, elem_classes="optional")
        self.outputs = [self.job, self._error]
        self.changed = self._wire(push)

    def turn_to(self, job_id: str) -> Updates:
        """For `outputs`. A refusal concerned the job that was shown before."""
        return {self.job: job_id, self._error: ""}

    def show_after(self, triggers: Sequence[Trigger]) -> list[Trigger]:
        buttons = [self._cancel, self._again, self._delete]
        outputs = [self._card, self._report, self._timer, self._sharing, *buttons]
        return self._page.on(
            triggers, self._show, [self.job], outputs, queue=False, trigger_mode="always_last"
        )

    def start_after(self, triggers: Sequence[Trigger]) -> list[Trigger]:
        shown = self.show_after(triggers)
        if self._service.deployment.zero_gpu:
            self._page.on(shown, self._attend, [self.job], [self._error], concurrency_id="gpu")
        return shown

    def _wire(self, push: gr.Button) -> list[Trigger]:
        """Returns the triggers after which the visitor's jobs or their files are different."""
        page, job, errors = self._page, [self.job], self._error
        page.on([self._timer.tick], self._poll, job, [self._card, self._ended], queue=False)
        cancelled = page.on(
            [self._cancel.click], self._do_cancel, job, [], errors=errors, queue=False
        )
        # A button's own `js` could not stop its handler, so a refusal sends no job.
        ask = "(...all) => confirm('Delete this job and its files?') ? all : all.map(() => '')"
        deleted = page.on(
            [self._delete.click], self._do_delete, job, self.outputs, queue=False, js=ask
        )
        started = page.on([self._again.click], self._do_again, job, job, errors=errors)
        started += page.on(
            [push.click], self._do_push, [*job, *self._push.reads], job, errors=errors
        )
        return self.show_after([self._ended.change, *cancelled, *deleted]) + self.start_after(
            started
        )

    def _status(self, visit: Visit) -> Status | None:
        """Nothing, if the job is gone. A store that does not answer is another matter."""
        return self._service.find(visit.visitor, visit[self.job] or "")

    def _poll(self, visit: Visit) -> Updates:
        # The end is not shown from here: by now the panel may have moved on to another job.
        status = self._status(visit)
        if status is None or status.ending:
            return {self._ended: visit[self.job]}
        return {self._card: job_view.card(self._service, status), self._ended: ""}

    def _show(self, visit: Visit) -> Updates:
        status = self._status(visit)
        ended, going = bool(status and status.ending), bool(status and not status.ending)
        return {
            self._card: job_view.card(self._service, status) if status else self._empty,
            self._report: job_view.report(self._service, status) if status else "",
            self._timer: gr.update(active=going),
            self._cancel: gr.update(visible=going),
            self._again: gr.update(visible=ended),
            self._delete: gr.update(visible=ended),
            self._sharing: gr.update(visible=bool(status and self._service.references(status))),
        }

    def _attend(self, visit: Visit) -> Updates:
        if status := self._status(visit):
            self._service.attend(status.job)
        return {}

    def _do_cancel(self, visit: Visit) -> Updates:
        self._service.cancel(visit.visitor, visit[self.job])
        return {self._error: ""}

    def _do_delete(self, visit: Visit) -> Updates:
        self._service.delete(visit.visitor, visit[self.job])
        return self.turn_to("")

    def _do_again(self, visit: Visit) -> Updates:
        return self.turn_to(self._service.again(visit.visitor, visit[self.job]).id)

    def _do_push(self, visit: Visit) -> Updates:
        status = self._service.status(visit.visitor, visit[self.job])
        options = {"output": "", **self._push.read(visit)}
        options["inputs"] = self._service.references(status)
        return self.turn_to(self._service.submit(visit.visitor, "push", options).id)
