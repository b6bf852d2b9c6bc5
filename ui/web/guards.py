"""Closes the doors of Gradio's that this app has no use for."""

import re
import shutil
from pathlib import Path
from typing import NoReturn

import gradio as gr
from gradio import processing_utils
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.jobs.deployment import LOOPBACK, Deployment

_SPARE_BYTES = 500_000_000  # so that the job store can always be written
# The rest serve any upload to anyone who knows its path, or store and fetch things for visitors.
_NEEDED = re.compile(
    r"(upload|upload_progress|info|openapi\.json|startup-events|app_id|cancel|reset|login_check"
    r"|user|token)/?|(queue|run|api|call|heartbeat)/.*"
)


def _only_needed_requests(app: ASGIApp, uploads: Path) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        _, is_api, route = scope.get("path", "").partition("/gradio_api/")
        answer = app
        if is_api and not _NEEDED.fullmatch(route):
            answer = PlainTextResponse("Not found.", 404)
        elif route.rstrip("/") == "upload":
            size = int(Headers(scope=scope).get("content-length", 0))
            if size > shutil.disk_usage(uploads).free - _SPARE_BYTES:
                answer = PlainTextResponse("The server's disk has no room for this upload.", 507)
        await answer(scope, receive, send)

    return guarded


async def _refuse_download(*_: object, **__: object) -> NoReturn:
    raise gr.Error("Addresses are not fetched. Upload the file.", print_exception=False)


def guards(deployment: Deployment) -> list[Middleware]:
    # Gradio downloads whatever address a caller sends in place of a file, at any size.
    processing_utils.async_ssrf_protected_download = _refuse_download
    found = [Middleware(_only_needed_requests, deployment.data_dir)]
    if not deployment.shared:
        # Else a web page could point its own name at this machine, and act as its user.
        found.append(Middleware(TrustedHostMiddleware, allowed_hosts=LOOPBACK))
    return found
