"""The command that does what a job of the app did."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from engine.errors import StudioError
from engine.files.references import Reference
from engine.files.source import Labelled, Location
from engine.jobs.paths import label_of
from engine.jobs.record import Job
from engine.jobs.spec import parse
from ui.operations import OPERATIONS, POSITIONAL


def _labels(references: Sequence[Location]) -> dict[Location, str]:
    """Different inputs of one name cannot be in one folder, so each gets a numbered one."""
    labels = {reference: label_of(reference) for reference in references}
    taken = list(labels.values())
    return {
        reference: f"{number}/{label}" if taken.count(label) > 1 else label
        for number, (reference, label) in enumerate(labels.items(), 1)
    }


def _words(name: str, value: Any, labels: Mapping[Location, str]) -> Iterator[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
        return
    for item in value if isinstance(value, tuple) else [value]:
        text = labels[item] if isinstance(item, Path | Reference) else str(item)
        if isinstance(item, Labelled):
            text = f"{item.label}={labels[item.location]}"
        if name in POSITIONAL:
            yield f"./{text}" if text.startswith("-") else text
        else:
            yield "-o" if name == "output" else f"--{flag}"
            yield f"{name}.json" if isinstance(item, BaseModel) else text


def command_of(job: Job) -> str:
    """For a POSIX shell, in the folder that holds the inputs. Nothing, if it cannot be said."""
    try:
        request = parse(OPERATIONS[job.operation], job.options)
    except (StudioError, KeyError):
        return ""
    if job.shelf:
        request = request.model_copy(update={"output": f"{job.shelf}/{request.output}"})
    given, words = request.given(), ["consensus", job.operation]
    labels = _labels(request.paths())
    for name in sorted(given, key=lambda name: name not in POSITIONAL):
        words += _words(name, given[name], labels)
    return shlex.join(words)
