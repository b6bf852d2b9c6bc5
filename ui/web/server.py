"""Building and launching the app."""

import os
import signal
import time
from contextlib import suppress
from functools import partial
from urllib.request import getproxies

import gradio as gr

from engine.errors import StudioError
from engine.jobs.context import WorkerContext
from engine.jobs.deployment import Deployment
from engine.jobs.service import Service
from engine.resources import ASSETS
from ui.examples import write_example
from ui.operations import OPERATIONS
from ui.web import api, coalesce_tab, edit_tab, guide_tab, jobs_tab, merge_tab, split_tab
from ui.web.downloads import download_route
from ui.web.guards import guards
from ui.web.page import Page

_TABS = {
    "Merge": merge_tab.build,
    "Coalesce embeddings": coalesce_tab.build,
    "Split LoRA": split_tab.build,
    "EditAnything": edit_tab.build,
    "Jobs": jobs_tab.build,
    "Guide": guide_tab.build,
}


def open_service(deployment: Deployment) -> Service:
    in_request = None
    if deployment.zero_gpu:
        from ui.web.zero_gpu import zero_gpu_runner

        in_request = zero_gpu_runner(deployment.zero_gpu_s)
    example = partial(write_example, deployment.data_dir / "examples")
    return Service(WorkerContext(deployment, OPERATIONS, "ui.child"), example, in_request)


def build(service: Service) -> gr.Blocks:
    app = gr.Blocks(title="Consensus Studio", analytics_enabled=False)
    with app:
        page = Page(app, service)
        gr.HTML("<h1>Consensus Studio</h1>", padding=False)
        for title, fill in _TABS.items():
            with gr.Tab(title) as tab:
                fill(page, tab)
        with gr.Accordion("Hugging Face token", open=False, elem_id="token"):
            page.token.render()
        api.build(service)
    return app


def _theme() -> gr.Theme:
    """The default, without its fonts from the web, and with help that is dark enough to read."""
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    return theme.set(
        block_title_text_color="*body_text_color",
        block_info_text_color="*neutral_500",
        block_info_text_color_dark="*neutral_400",
        button_primary_background_fill="*primary_600",
    )


def _bypass_proxies(host: str) -> None:
    """Gradio starts by calling itself over HTTP, which a proxy cannot pass on."""
    if proxies := getproxies():
        proxies["no"] = ",".join(filter(None, (proxies.get("no"), host, "localhost")))
        # All are set, since one such variable hides the system's settings on macOS and Windows.
        os.environ.update({f"{scheme}_proxy": value for scheme, value in proxies.items()})


def _start(app: gr.Blocks, service: Service) -> None:
    deployment, host = service.deployment, service.deployment.host.strip("[]")
    _bypass_proxies(host)
    try:
        app.launch(
            server_name=f"[{host}]" if ":" in host else host,
            server_port=deployment.port,
            auth=deployment.accounts or None,
            auth_message="Consensus Studio",
            max_file_size=int(deployment.max_upload_gb * 1e9),
            share=False,
            ssr_mode=False,
            num_workers=0,  # they would serve uploads on ports of their own, past the guards
            _frontend=False,  # else the start fails if the page takes 3 s on a busy machine
            mcp_server=False,
            run_history=False,
            enable_monitoring=False,
            prevent_thread_lock=True,
            quiet=True,
            theme=_theme(),
            css_paths=[ASSETS / "report.css", ASSETS / "app.css"],
            footer_links=["api"],
            app_kwargs={"routes": [download_route(service)], "middleware": guards(deployment)},
        )
    except OSError as error:
        # Gradio hides the cause, and its own advice names settings that do not apply here.
        port = f"port {deployment.port}" if deployment.port else "any port"
        raise StudioError(
            f"The app cannot listen on {port} of {host}: it is taken, or that is no address of "
            "this machine. Choose another --port or --host."
        ) from error


def launch(host: str | None = None, port: int | None = None) -> None:
    """Serve until interrupted or terminated."""
    service = open_service(Deployment.load(host=host, port=port))
    os.environ["GRADIO_TEMP_DIR"] = str(service.paths.incoming)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), service.running():
        _start(app := build(service), service)
        print(f"Consensus Studio is at {app.local_url}", flush=True)  # noqa: T201
        while True:
            time.sleep(60)
