"""Inputs that are named by a scheme: `hf://` for the Hub, and the app's own, such as `upload://`."""

import re
from pathlib import Path, PurePosixPath

_REFERENCE = re.compile(r"(\w{2,}):(?:/+(.*))?", re.DOTALL)


class Reference(str):
    """The text `scheme://part/part`."""

    __slots__ = ()

    @property
    def name(self) -> str:
        return "".join(parts_of(self)[-1:])


def parse_location(given: object) -> Path | Reference:
    """A reference if the text starts with a scheme, and otherwise a path on this machine."""
    if not isinstance(given, str | Path):
        raise ValueError("give a path or a reference, as text")
    match = _REFERENCE.fullmatch(given.as_posix() if isinstance(given, Path) else given)
    if match is None:
        return Path(given)
    return Reference(f"{match[1]}://{'/'.join(PurePosixPath(match[2] or '').parts)}")


def scheme_of(location: object) -> str | None:
    return location.partition("://")[0] if isinstance(location, Reference) else None


def parts_of(location: object) -> tuple[str, ...]:
    """What follows the scheme of a reference."""
    return PurePosixPath(location).parts[1:] if isinstance(location, Reference) else ()


def is_on_hub(location: object) -> bool:
    return scheme_of(location) == "hf"
