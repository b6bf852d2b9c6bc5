"""Widgets made from the fields of a request, with their defaults and help."""

from typing import Literal, get_args, get_origin

import gradio as gr
from gradio.components import Component
from pydantic import BaseModel


def widget(model: type[BaseModel], name: str) -> Component:
    field = model.model_fields[name]
    label, info = name.replace("_", " ").capitalize(), field.description
    if get_origin(field.annotation) is Literal:
        return gr.Radio(
            list(get_args(field.annotation)), value=field.default, label=label, info=info
        )
    if field.annotation is bool:
        return gr.Checkbox(field.default, label=label, info=info)
    return gr.Textbox(label=label, info=info, lines=2, placeholder="One on each line")
