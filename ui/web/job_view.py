"""Jobs as HTML."""

import time
from collections.abc import Sequence
from contextlib import suppress

from engine.files.references import parse_location
from engine.jobs.paths import label_of
from engine.jobs.record import Job, Status
from engine.jobs.service import Service
from engine.jobs.spec import PAGE
from engine.reports.render import fill
from engine.units import format_bytes, format_duration
from ui.repeat import command_of
from ui.web.downloads import ARCHIVE, files_of, link_to
from ui.web.page import in_page_words

_MOST_BUTTONS = 2  # more files than this are offered as an archive, and listed folded


def message_of(service: Service, status: Status) -> str:
    if ending := status.ending:
        if ending.state == "failed" and service.paths.results(status):
            return f"{ending.message} Its result had been written, and is whole."
        return ending.message
    if status.lease:
        return "Cancelling" if status.cancelling else status.lease.text
    place = f"Number {service.position(status.job)} in the {status.job.queue.upper()} queue."
    return f"{place} {service.notice(status.job.queue)}".strip()


def _title(job: Job) -> str:
    name = job.options["output"]
    return f"{job.operation.capitalize()}: {f'{job.shelf}/{name}' if job.shelf else name}"


def card(service: Service, status: Status) -> str:
    job, ending = status.job, status.ending
    groups: dict[str, list[dict[str, str]]] = {"result": [], "reports": [], "guide": []}
    for name, path in files_of(service, status).items() if ending else ():
        group, _, shown = name.partition("/")
        with suppress(OSError):
            size = format_bytes(path.stat().st_size)
            groups[group].append({"name": shown, "link": link_to(job, name), "size": size})
    left_s = job.keep_s and ending and max(ending.ended + job.keep_s - time.time(), 1)
    return fill(
        "job.html",
        title=_title(job),
        state=status.state,
        message=in_page_words(message_of(service, status)),
        share=status.lease and status.lease.share,
        archive=link_to(job, ARCHIVE) if len(groups["result"]) > _MOST_BUTTONS else None,
        is_video=job.operation == "edit",
        shelved=bool(job.shelf and groups["result"]),
        expires=left_s and format_duration(left_s),
        **groups,
    )


def report(service: Service, status: Status) -> str:
    if not status.ending:
        return ""
    page = ""
    with suppress(OSError):
        page = (service.paths.reports(status.job) / PAGE).read_text(encoding="utf-8")
    return fill("command.html", command=command_of(status.job)) + page


def listing(statuses: Sequence[Status], chosen: str) -> str:
    rows = []
    for status in statuses:
        job = status.job
        inputs = job.options.get("inputs") or [job.options.get(n) for n in ("checkpoint", "guide")]
        rows.append(
            {
                "id": job.id,
                "title": _title(job),
                "state": status.state,
                "inputs": ", ".join(label_of(parse_location(name)) for name in inputs if name),
                "age": format_duration(max(time.time() - job.created, 1)),
            }
        )
    return fill("jobs.html", jobs=rows, chosen=chosen)
