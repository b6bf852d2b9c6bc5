"""The preset menu, which follows the kind of input, and the configuration that can replace it."""

from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

import gradio as gr
from pydantic import ValidationError

from engine.errors import explain_invalid
from engine.methods.cwb.settings import Menu, Settings, load_menu
from engine.methods.protocol import InputKind
from engine.methods.registry import methods_for
from engine.operations.configuration import format_config
from engine.reports.render import fill
from engine.reports.section import format_setting
from ui.web.fields import Form
from ui.web.page import Page, Updates, Visit, label_for, note

_DEFAULT = "default"
_NAMES = list(Settings.model_fields)


class BlendSettings:
    """`first` is the default preset, where that is not the first of the menu."""

    def __init__(self, page: Page, form: Form, menu: Menu, first: str | None = None) -> None:
        self._page, self._first, self._custom = page, first, Form(Settings)
        self.menu = gr.Textbox(menu, visible="hidden", container=False, elem_classes="unseen")
        self._form = form
        with gr.Column() as self.column:
            self._add_controls(menu)
        self._load_button = gr.UploadButton("Load a configuration or merged file", size="md")
        self.outputs = [self.menu, self._preset]
        form.derive("preset", [self._preset, self._is_custom, self.menu], self._read_preset)
        form.derive("config", self._custom.reads, self._read_config)
        self._wire()

    def wire_loading(self, errors: gr.HTML) -> None:
        """Once the form has all of its controls, which a merged file's options may fill."""
        filled = [self._is_custom, *self._custom.reads, *self._form.controls.values()]
        button = self._load_button
        self._page.on([button.upload], self._load, [button], filled, errors=errors)

    def follow(self, visit: Visit, menu: Menu) -> Updates:
        """Offer this menu, if another is on offer."""
        if menu == visit[self.menu]:
            return {}
        return {
            self.menu: menu,
            self._preset: gr.update(choices=self._choices(menu), value=_DEFAULT),
        }

    def _add_controls(self, menu: Menu) -> None:
        with gr.Group():
            self._preset = gr.Dropdown(
                self._choices(menu), value=_DEFAULT, label="Preset", allow_custom_value=True
            )
            self._values = gr.HTML(self._table(menu, _DEFAULT), elem_classes="preset-values")
            self._is_custom = gr.Checkbox(
                label="Custom configuration", info="Your own twelve values replace the preset."
            )
        with gr.Column(visible=False) as self._panel:
            start = self._settings(menu, _DEFAULT)
            for pair in zip(_NAMES[::2], _NAMES[1::2], strict=True):
                with gr.Row():
                    for name in pair:
                        self._custom.add(name, value=getattr(start, name), min_width=200)
            self._save = gr.HTML(padding=False)

    def _wire(self) -> None:
        page, controls = self._page, self._custom.reads
        chosen, shown = [self.menu, self._preset, self._is_custom], [self._preset, self._values]
        quick: dict[str, Any] = {"queue": False, "trigger_mode": "always_last"}
        picked = [self._preset.change, self.menu.change]
        page.on(picked, self._show_preset, chosen, [self._values, *controls], **quick)
        page.on([self._is_custom.change], self._switch, chosen, [*shown, self._panel], **quick)
        edited = [self._is_custom.change, *self._custom.changes]
        page.on(edited, self._offer_file, controls, [self._save], **quick)

    def _default(self, menu: Menu) -> str:
        return self._first or next(iter(load_menu(menu)))

    def _choices(self, menu: Menu) -> list[tuple[str, str]]:
        default = self._default(menu)
        others = [(name, name) for name in load_menu(menu) if name != default]
        return [(f"{default} (default)", _DEFAULT), *others]

    def _settings(self, menu: Menu, name: str) -> Any:
        presets = load_menu(menu if menu in get_args(Menu) else "dense")
        return presets.get(name) or presets[self._default(menu)]

    def _table(self, menu: Menu, name: str) -> str:
        preset = self._settings(menu, name)
        values = {label_for(field): format_setting(getattr(preset, field)) for field in _NAMES}
        return fill("preset.html", purpose=preset.purpose, values=values)

    def _read_preset(self, visit: Visit) -> str | None:
        name = visit[self._preset]
        return None if visit[self._is_custom] or name == _DEFAULT else name

    def _read_config(self, visit: Visit) -> dict[str, Any] | None:
        return self._custom.read(visit) if visit[self._is_custom] else None

    def _show_preset(self, visit: Visit) -> Updates:
        menu, name = visit[self.menu], visit[self._preset]
        start = (
            {} if visit[self._is_custom] else self._custom.filled(dict(self._settings(menu, name)))
        )
        return {self._values: self._table(menu, name), **start}

    def _switch(self, visit: Visit) -> Updates:
        custom = visit[self._is_custom]
        shown = {self._preset: not custom, self._values: not custom, self._panel: custom}
        return {part: gr.update(visible=visible) for part, visible in shown.items()}

    def _offer_file(self, visit: Visit) -> Updates:
        try:
            text = format_config(Settings(**self._custom.read(visit)))
        except ValidationError as error:
            return {self._save: note(explain_invalid(error))}
        link = f"data:application/toml,{quote(text)}"
        return {
            self._save: f'<a class="file" download="cwb.toml" href="{link}">Save as cwb.toml</a>'
        }

    def _load(self, visit: Visit) -> Updates:
        [reference] = self._page.service.paths.take_uploads([Path(visit[self._load_button])])
        options = self._page.ask_about(visit, "config", reference)
        settings = options.pop("config", {})
        if options.get("method") in {methods_for(kind)[0].name for kind in get_args(InputKind)}:
            options["method"] = "auto"  # as the form calls each kind's default
        return {
            self._is_custom: bool(settings),
            **self._custom.filled(settings),
            **self._form.filled(options),
        }
