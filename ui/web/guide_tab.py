"""The Guide tab: the manual. It opens no model."""

import re

import gradio as gr

from ui.manual import PAGES, read_page
from ui.web.page import Page, note

_NO_REPORT = "This is the manual. It reads no tensor, so there is no result and no report."


def _text(name: str) -> str:
    """Links between pages become their names, as here the pages have no addresses."""
    return re.sub(r"\[([^\]]+)\]\([\w#.-]+\)", r"*\1*", read_page(name))


def build(page: Page, _: gr.Tab) -> None:
    gr.HTML(note(_NO_REPORT, "hint"), padding=False)
    titles = [(read_page(name).partition("\n")[0].lstrip("# "), name) for name in PAGES]
    choice = gr.Radio(titles, value=PAGES[0], show_label=False, container=False)
    text = gr.Markdown(_text(PAGES[0]), latex_delimiters=[], elem_id="manual")
    page.on([choice.change], lambda v: {text: _text(v[choice])}, [choice], [text], queue=False)
