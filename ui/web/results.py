"""Where results are kept, and the route that serves them.

Gradio's own file outputs hash and copy a file while the whole server waits.
"""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route


class _Download(FileResponse):
    chunk_size = 1 << 20


@dataclass(frozen=True)
class Results:
    """Each result has a folder whose name cannot be guessed, and is the key to it."""

    root: Path

    def new_folder(self) -> Path:
        return self.root / secrets.token_hex(16)

    def link(self, path: Path) -> str:
        return f"/results/{path.parent.name}/{quote(path.name)}"

    def route(self) -> Route:
        return Route("/results/{key}/{name}", self._serve, methods=["GET", "HEAD"])

    def _serve(self, request: Request) -> Response:
        key, name = request.path_params["key"], request.path_params["name"]
        if re.fullmatch("[0-9a-f]{32}", key):
            for path in (self.root / key).glob("*"):
                if path.name == name and path.is_file():
                    headers = {"Content-Security-Policy": "sandbox"}
                    return _Download(path, filename=name, headers=headers)
        return PlainTextResponse("There is no such result.", 404)
