"""The errors that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

OUT_OF_MEMORY = "Memory ran out. Close other programs, and run it again."

_LONGEST_START, _LONGEST_END = 1500, 500


class StudioError(Exception):
    """A refusal or failure whose message names the file, the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        # What is quoted from a damaged file can be megabytes long.
        if len(message) > _LONGEST_START + _LONGEST_END:
            start, end = message[:_LONGEST_START], message[-_LONGEST_END:]
            message = f"{start.rsplit(' ', 1)[0]} ... {end.split(' ', 1)[-1]}"
        super().__init__(message)


class CancelledError(StudioError):
    """The job was stopped on request, and published nothing."""


def explain_invalid(error: ValueError) -> str:
    """Put a parser's fault, or every one that pydantic found, into one line."""
    if not isinstance(error, ValidationError):
        return str(error)
    faults = []
    for fault in error.errors():
        field = ".".join(str(part) for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "tuple_type":
            message = "give a list, in square brackets"
        faults.append(f"{field}: {message}" if field else message)
    return "; ".join(faults)


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn the system's failure to read `path` into a message."""
    try:
        yield
    except OSError as error:
        raise StudioError(
            f"{path}: cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's failure to write `path` into a message."""
    try:
        yield
    except OSError as error:
        raise StudioError(
            f"{path}: cannot be written ({error.strerror}). "
            "Choose a folder that you may write to and that has room."
        ) from error
