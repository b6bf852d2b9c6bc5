"""Choosing inputs: by upload, from the models folder or an earlier job, or by a typed reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from engine.errors import StudioError
from engine.files.references import parse_location
from engine.jobs.paths import label_of
from engine.jobs.service import Service, Visitor
from ui.web.page import Page, Updates, Visit, note

_RECENT_JOBS = 30
_NOTHING = ("(none)", "")  # Gradio's single choice has no button that clears it


def _labelled(reference: str) -> tuple[str, str]:
    return label_of(parse_location(reference)), reference


def _earlier_results(service: Service, visitor: Visitor, suffix: str) -> list[tuple[str, str]]:
    return [
        (f"{label_of(parse_location(reference))} (job {status.job.id[-6:]})", reference)
        for status in service.jobs(visitor, _RECENT_JOBS)
        if not status.job.shelf
        for reference in service.references(status, suffix)
    ]


def clean(reference: str | None) -> str | None:
    """File managers put quotes around a path that is copied."""
    return (reference or "").strip().strip('"') or None


class Picker:
    """`categories` of the models folder are offered, and earlier results with this `suffix`."""

    def __init__(
        self,
        page: Page,
        name: str,
        label: str,
        info: str,
        *,
        errors: gr.HTML,
        categories: Sequence[str] = (),
        suffix: str = ".safetensors",
        multiple: bool = False,
    ) -> None:
        self._page, self._categories, self._suffix = page, categories, suffix
        self._errors = errors
        with gr.Group(elem_id=name, elem_classes="picker"):
            self.choice = gr.Dropdown(
                [],
                value=[] if multiple else None,
                label=label,
                info=info,
                multiselect=multiple,
                allow_custom_value=True,
                interactive=True,
            )
            self._drop = gr.File(
                file_count="multiple", show_label=False, height=76, elem_classes="drop"
            )
        both = [self._drop, self.choice]
        page.on([self._drop.upload], self._take, both, both, errors=errors)

    def offering(self, visitor: Visitor, chosen: Any) -> Updates:
        """An update to `chosen`, among all that the visitor can choose now."""
        service = self._page.service
        choices = _earlier_results(service, visitor, self._suffix)
        choices += map(_labelled, service.paths.list_models(self._categories))
        listed = {reference for _, reference in choices}
        own = dict.fromkeys(chosen if isinstance(chosen, list) else [chosen])
        choices[:0] = [_labelled(typed) for typed in own if typed and typed not in listed]
        if not self.choice.multiselect:
            choices.insert(0, _NOTHING)
        return {self.choice: gr.update(choices=choices, value=chosen)}

    def refreshed(self, visit: Visit) -> Updates:
        """New choices alone: the visitor may be choosing meanwhile."""
        update = self.offering(visit.visitor, visit[self.choice])[self.choice]
        return {self.choice: gr.update(choices=update["choices"])}

    def _take(self, visit: Visit) -> Updates:
        """The drop area is emptied in any case, or refused files would come with every upload."""
        try:
            updates = self.offering(visit.visitor, self._with_uploads(visit))
        except StudioError as error:
            updates = {self._errors: note(str(error))}
        return {self._drop: None, **updates}

    def _with_uploads(self, visit: Visit) -> list[str] | str:
        new = self._page.service.paths.take_uploads(list(map(Path, visit[self._drop] or ())))
        if self.choice.multiselect:
            return [*(visit[self.choice] or ()), *new]
        if len(new) > 1:
            raise StudioError(f"“{self.choice.label}” takes one file, not {len(new)}. Upload one.")
        return "".join(new)
