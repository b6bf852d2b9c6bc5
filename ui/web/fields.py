"""Controls made from the fields of a request, with their defaults and help."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

import gradio as gr
from gradio.components import Component
from pydantic import BaseModel

from engine.options import Options
from ui.web.page import Trigger, Updates, Visit, label_for

_UNDECIDED = {"auto": None, "on": True, "off": False}


def _same(value: Any) -> Any:
    return value


def _or_none(text: str | None) -> str | None:
    return (text or "").strip() or None


class Form:
    """The controls for one pydantic model. Whatever is left empty keeps its default."""

    def __init__(self, model: type[BaseModel]) -> None:
        self.model = model
        self.fields = model.option_fields() if issubclass(model, Options) else model.model_fields
        self.controls: dict[str, Component] = {}
        self.changes: list[Trigger] = []
        self.reads: list[Component] = []
        self._readers: dict[str, Callable[[Visit], Any]] = {}

    def add(self, *names: str, **style: Any) -> None:
        for name in names:
            control, convert = self._control(name, style)
            self.bind(name, control, convert)

    def row(self, *names: str) -> None:
        with gr.Row():
            self.add(*names, min_width=180)

    def bind(self, name: str, control: Component, convert: Callable[[Any], Any] = _same) -> None:
        self.controls[name] = control
        self.derive(name, [control], lambda visit: convert(visit[control]))

    def derive(self, name: str, controls: list[Component], read: Callable[[Visit], Any]) -> None:
        self._readers[name] = read
        self.reads += controls
        for control in controls:
            typed = isinstance(control, gr.Textbox) and control.visible != "hidden"
            self.changes.append(getattr(control, "blur" if typed else "change"))

    @property
    def names(self) -> set[str]:
        return set(self._readers)

    def read(self, visit: Visit) -> dict[str, Any]:
        values = {name: read(visit) for name, read in self._readers.items()}
        return {name: value for name, value in values.items() if value is not None}

    def filled(self, options: Mapping[str, Any]) -> Updates:
        """Put these values into the controls that there are for them."""
        updates: Updates = {}
        for name in options.keys() & self.controls.keys():
            value = options[name]
            if isinstance(value, list):
                separator = "\n" if self.fields[name].annotation == tuple[str, ...] else " "
                value = separator.join(map(str, value))
            elif self.fields[name].annotation == bool | None:
                value = next((word for word in _UNDECIDED if _UNDECIDED[word] is value), "auto")
            updates[self.controls[name]] = value
        return updates

    def default(self, name: str) -> Any:
        """As its control shows it."""
        field = self.fields[name]
        if field.annotation == bool | None:
            return "auto"
        return None if field.is_required() or field.default == () else field.default

    def _control(self, name: str, style: dict[str, Any]) -> tuple[Component, Callable[[Any], Any]]:
        field = self.fields[name]
        kind = field.annotation
        look = {"value": self.default(name), "label": label_for(name), "info": field.description}
        look |= {"interactive": True, **style}
        if get_origin(kind) is Literal:
            return gr.Radio(**{"choices": list(get_args(kind)), **look}), _same
        if kind is bool:
            return gr.Checkbox(**look), _same
        if kind == bool | None:
            return gr.Radio(list(_UNDECIDED), **look), _UNDECIDED.get
        if kind in {int, float}:
            return gr.Number(step=1 if kind is int else 0.01, **look), _same
        if kind == tuple[str, ...]:
            box = gr.Textbox(lines=2, placeholder="One on each line", **look)
            return box, lambda text: [text or ""]
        if get_origin(kind) is tuple:
            return gr.Textbox(**look), lambda text: (text or "").replace(", ", " ").split()
        hint = {} if kind is str else {"placeholder": "auto"}
        return gr.Textbox(**{**hint, **look}), _or_none
