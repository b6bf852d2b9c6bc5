"""What all tabs share: who the visitor is, and how a handler is attached to an event."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr
from gradio.blocks import Block

from engine.errors import StudioError
from engine.files.references import parse_location
from engine.jobs.service import Service, Visitor
from engine.reports.render import fill
from ui.operations import OPERATIONS

Updates = dict[Block, Any]
Trigger = Callable[..., Any]  # such as `button.click`, or an earlier event's `then`

SHORTEST_KEY = 10
SLOW_EVENTS: dict[str, Any] = {"concurrency_id": "children", "concurrency_limit": 16}
# A browser's jobs are those made under this random key. Cookies do not work in a Space's frame.
_REMEMBER_KEY = """() => {
    const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    try { return localStorage.consensusKey ??= key; } catch { return key; }
}"""
_FIELDS = {name for op in OPERATIONS.values() for name in op.request_type.option_fields()}


def label_for(field: str) -> str:
    return field.replace("_", " ").capitalize()


def in_page_words(message: str) -> str:
    """Messages name the command line's options, and here those are controls."""

    def name(match: re.Match[str]) -> str:
        field = match[1].replace("-", "_")
        return f"“{label_for(field)}”" if field in _FIELDS else match[0]

    return re.sub(r"(?<!\S)--([a-z][a-z0-9-]*)", name, message)


def note(text: str, tone: str = "refusal") -> str:
    return fill("note.html", text=in_page_words(text), tone=tone) if text else ""


def is_refusal(html: str | None) -> bool:
    return 'class="note refusal"' in (html or "")


def visitor_of(request: gr.Request, key: str, token: str) -> Visitor:
    if request.username:
        return Visitor.of(f"login {request.username}", token)
    if len(key) < SHORTEST_KEY:
        raise StudioError("The page has not finished loading. Try again in a moment.")
    return Visitor.of(f"key {key}", token)


@dataclass(frozen=True)
class Visit:
    """One event: who caused it, the values of the components it asked for, and its own data."""

    visitor: Visitor
    values: Mapping[Block, Any]
    event: gr.EventData

    def __getitem__(self, component: Block) -> Any:
        return self.values[component]


class Page:
    def __init__(self, app: gr.Blocks, service: Service) -> None:
        self.service = service
        self._key = gr.Textbox(visible=False)
        self.token = gr.Textbox(
            label="Hugging Face token",
            info="For private or gated inputs, and for pushing. It is never stored.",
            type="password",
            render=False,
        )
        self.loaded: Trigger = app.load(None, None, self._key, js=_REMEMBER_KEY).then

    def on(
        self,
        triggers: Sequence[Trigger],
        handler: Callable[[Visit], Updates],
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        *,
        errors: gr.HTML | None = None,
        **options: Any,
    ) -> list[Trigger]:
        """Returns the triggers for what should follow. A refusal is shown in `errors`.

        Handlers that may wait for a child go through Gradio's queue, so that they cannot take all
        of its threads. Quick ones pass `queue=False`."""

        def run(values: dict[Block, Any], request: gr.Request, event: gr.EventData) -> Any:
            try:
                visitor = visitor_of(request, values[self._key] or "", values[self.token] or "")
                return handler(Visit(visitor, values, event)) or gr.skip()
            except StudioError as error:
                return {errors: note(str(error))} if errors else gr.skip()

        reads = {self._key, self.token, *inputs}
        writes = list(dict.fromkeys([*outputs, *([errors] if errors else [])]))
        options = {"api_visibility": "private", "show_progress": "hidden", **options}
        if options.get("queue", True):
            options = SLOW_EVENTS | options
        events = [trigger for trigger in triggers if hasattr(trigger, "has_trigger")]
        chained = [trigger for trigger in triggers if trigger not in events]
        attached = [trigger(run, reads, writes, **options) for trigger in chained]
        attached += [gr.on(events, run, reads, writes, **options)] if events else []
        return [event.then for event in attached]

    def ask_about(self, visit: Visit, call: str, reference: str, **more: Any) -> Any:
        """Have a child look at one of the visitor's files."""
        return self.service.ask_about(visit.visitor, call, parse_location(reference), **more)
