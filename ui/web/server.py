"""Building and launching the app."""

from pathlib import Path

import gradio as gr

from engine.errors import StudioError
from ui.web import merge_tab
from ui.web.environment import Environment
from ui.web.results import Results

_ASSETS = Path(__file__).parents[2] / "assets"


def launch(port: int | None = None) -> None:
    """Serve on this machine alone, until interrupted."""
    results = Results(Environment().data_dir.expanduser() / "results")
    # Uploads are copies of the user's files, and go after a day or when the app stops.
    with gr.Blocks(
        title="Consensus Studio", analytics_enabled=False, delete_cache=(3600, 86400)
    ) as app:
        gr.Markdown("# Consensus Studio")
        with gr.Tab("Merge"):
            merge_tab.build(results)
    try:
        app.launch(
            server_name="127.0.0.1",
            server_port=port,
            share=False,
            ssr_mode=False,
            run_history=False,
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            css_paths=[_ASSETS / "report.css", _ASSETS / "app.css"],
            footer_links=[],
            app_kwargs={"routes": [results.route()]},
        )
    except OSError as error:
        raise StudioError(f"The app cannot start ({error}). Choose another --port.") from error
