"""The route that serves a job's files, with resume and no copy.

Gradio's own file outputs hash and copy a file while the whole server waits. A link holds the job's
secret, and needs no login, so that it also suits `curl`.
"""

import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from engine.files.references import parse_location, scheme_of
from engine.jobs.paths import KEPT_WITH_JOB, visible_files
from engine.jobs.record import Job, Status
from engine.jobs.service import Service
from engine.jobs.spec import PAGE

ARCHIVE = "result.zip"

_CHUNK_BYTES = 1 << 20
_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private",
}


class _Download(FileResponse):
    chunk_size = _CHUNK_BYTES


def link_to(job: Job, name: str) -> str:
    return f"/files/{job.id}-{job.secret}/{quote(name)}"


def files_of(service: Service, status: Status) -> dict[str, Path]:
    """By their names in links: `result/...`, `reports/...` and an edit's `guide/...`."""
    paths, job = service.paths, status.job
    files = {f"result/{name}": path for name, path in paths.results(status).items()}
    reports = visible_files(paths.reports(job))
    files |= {f"reports/{path.name}": path for path in reports if path.name != PAGE}
    if scheme_of(guide := parse_location(job.options.get("guide", ""))) in KEPT_WITH_JOB:
        files[f"guide/{guide.name}"] = paths.kept_input(job, guide)
    return files


class _Outlet(io.RawIOBase):
    """Collects what is written, for a response to send on."""

    def __init__(self) -> None:
        self.pending: list[bytes] = []

    def write(self, content: bytes) -> int:  # type: ignore[override]
        self.pending.append(content)
        return len(content)

    def take(self) -> bytes:
        content, self.pending = b"".join(self.pending), []
        return content


def _zipped(files: Mapping[str, Path]) -> Iterator[bytes]:
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:
        for name, path in files.items():
            entry = zipfile.ZipInfo.from_file(path, name, strict_timestamps=False)
            with path.open("rb") as source, archive.open(entry, "w") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    target.write(chunk)
                    yield outlet.take()
    yield outlet.take()


def download_route(service: Service) -> Route:
    def serve(request: Request) -> Response:
        name, status = request.path_params["name"], service.opened_by(request.path_params["key"])
        if status and name == ARCHIVE and (results := service.paths.results(status)):
            content = _zipped(results if request.method == "GET" else {})
            headers = _HEADERS | {"Content-Disposition": "attachment"}
            return StreamingResponse(content, headers=headers, media_type="application/zip")
        if status and (path := files_of(service, status).get(name)) and path.is_file():
            return _Download(path, filename=path.name, headers=_HEADERS)
        return PlainTextResponse("There is no such file. Its job may have been deleted.", 404)

    return Route("/files/{key}/{name:path}", serve, methods=["GET", "HEAD"])
