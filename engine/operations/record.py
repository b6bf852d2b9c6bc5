"""The record that a result keeps of its request."""

from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from engine.files.hub import HubPath
from engine.files.source import Labelled
from engine.operations.inputs import Opened
from engine.recipes import Record


def record_of(opened: Opened, operation: str, **resolved: object) -> Record:
    """The request's options, with `resolved` ones in their place, and without empty ones."""
    files_by_name: dict[str, list[Path | HubPath]] = {}

    def without_paths(value: Any) -> Any:
        if isinstance(value, tuple):
            return [without_paths(item) for item in value]
        if isinstance(value, Labelled):
            return f"{value.label}={without_paths(value.location)}"
        if isinstance(value, Path | HubPath):
            name = opened.given_names.get(value, value.name)
            file = value.resolve() if isinstance(value, Path) else value
            files_by_name.setdefault(name, []).append(file)
            return name
        return value

    options = opened.request.options() | resolved
    del options["output"], options["overwrite"], options["stream"]
    kept = {name: without_paths(v) for name, v in options.items() if v is not None and v != ()}
    same_file = [name for name, files in files_by_name.items() if len(files) > len(set(files)) == 1]
    return Record(
        operation=operation, options=to_jsonable_python(kept), same_file=same_file or None
    )
