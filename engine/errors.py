"""The errors that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError


class StudioError(Exception):
    """A refusal or failure whose message names the file, the cause and the remedy."""


class CancelledError(StudioError):
    """The job was stopped on request, and published nothing."""


def explain_invalid(error: ValidationError) -> str:
    """Put every fault that pydantic found into one line."""
    faults = []
    for fault in error.errors():
        field = ".".join(str(part) for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{field}: {message}" if field else message)
    return "; ".join(faults)


@contextmanager
def reading(path: Path) -> Iterator[None]:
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
