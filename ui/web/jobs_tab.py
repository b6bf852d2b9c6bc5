"""The Jobs tab: the visitor's jobs, and the one that they chose."""

import gradio as gr

from ui.web import job_view
from ui.web.job_panel import JobPanel
from ui.web.page import Page, Updates, Visit

_MOST_LISTED, _POLL_S = 200, 2
_CHOOSE = """element.addEventListener("click", (event) => {
    const row = event.target.closest("[data-job]");
    if (row) trigger("select", {job: row.dataset.job});
});"""


def build(page: Page, tab: gr.Tab) -> None:
    timer = gr.Timer(_POLL_S, active=False)
    with gr.Row():
        with gr.Column(scale=2, min_width=300):
            listing = gr.HTML(padding=False, elem_id="job-list", js_on_load=_CHOOSE)
        with gr.Column(scale=3, min_width=320):
            panel = JobPanel(page, "jobs", "Choose a job to see its files and report.")

    def show_list(visit: Visit) -> Updates:
        statuses = page.service.jobs(visit.visitor, _MOST_LISTED)
        going = any(not status.ending for status in statuses)
        return {
            listing: job_view.listing(statuses, visit[panel.job]),
            timer: gr.update(active=going),
        }

    def choose(visit: Visit) -> Updates:
        return panel.turn_to(str(visit.event.job))

    chosen = page.on([listing.select], choose, [], panel.outputs, queue=False)
    shown = panel.show_after([*chosen, tab.select])
    triggers = [*shown, *panel.changed, timer.tick]
    page.on(triggers, show_list, [panel.job], [timer], errors=listing, queue=False)
