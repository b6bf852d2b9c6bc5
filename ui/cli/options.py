"""A command's options, made from the fields of its request."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from engine.errors import explain_invalid
from engine.files.references import Reference
from engine.files.source import InputPath, LabelledLocation, Location
from engine.operations.configuration import beneath, load_config, load_grid
from engine.options import Options
from ui.operations import POSITIONAL

Request = TypeVar("Request", bound=Options)

_FROM_FILES = ("config", "sweep_grid")  # options that are given as the file to read them from
_AS_TEXT: dict[Any, Any] = {
    InputPath | Reference: str,
    Location | None: str | None,
    tuple[Location, ...]: tuple[str, ...],
    tuple[LabelledLocation, ...]: tuple[str, ...],
}
_SHORT_FLAGS = {"output": ["-o"]}
_METAVARS = {
    **dict.fromkeys(["boundary_reference", "lora", "module"], "FILE"),
    "guide": "VIDEO",
    "reference": "IMAGE",
    "model": "REPO_OR_FOLDER",
    "output": "OUT",
    "preset": "NAME",
    "weight": "W",
    "ratio": "R,R",
    "input": "B=FILE",
    "exclude": "PATTERN",
    "discard": "PATTERN",
    "weight_for": "PATTERN=W,W",
    "blocks": "LIST",
    "strength": "S",
    "strength_for": "PATTERN=S",
    "rank": "N",
    "take": "PART=FILE",
}


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = Path | None if name in _FROM_FILES else field.annotation
    # These stay text until the request has told references from paths, and split lists.
    kind = tuple[str, ...] if name == "ratio" else _AS_TEXT.get(kind, kind)
    default = inspect.Parameter.empty if field.is_required() else field.default
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        kind = list[get_args(item)[0] if get_origin(item) is Annotated else item]  # type: ignore[misc]
    flag = name.replace("_", "-")
    if name in POSITIONAL:
        option = typer.Argument(metavar=POSITIONAL[name], help=field.description, readable=False)
    else:
        option = typer.Option(
            f"--{flag}/--no-{flag}" if default is True or kind == bool | None else f"--{flag}",
            *_SHORT_FLAGS.get(name, ()),
            help=field.description,
            metavar="FILE" if name in _FROM_FILES else _METAVARS.get(name),
            show_default=bool(default),
            readable=False,
            case_sensitive=False,
        )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def read_request(
    model: type[Request], context: typer.Context, options: dict[str, Any]
) -> tuple[Request, list[Path]]:
    """The request, and the files of settings that went into it.

    Options that were typed win over those that `--config` brings."""
    given = {}
    for name, value in options.items():
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            given[name] = value
    files = [given[name] for name in _FROM_FILES if name in given]
    if "sweep_grid" in given:
        given["sweep_grid"] = load_grid(given["sweep_grid"])
    note = ""
    if config := given.pop("config", None):
        lacks_base = "base" in model.option_fields() and not given.keys() & {"base", "method"}
        reused = load_config(config, lacks_base=lacks_base)
        given = beneath(given, {k: v for k, v in reused.items() if k in model.option_fields()})
        if len(reused) > 1:
            note = f" (with the options that {config} records; your own replace those)"
    try:
        return model.model_validate(given), files
    except ValidationError as error:
        raise typer.BadParameter(explain_invalid(error) + note) from error


def add_options(command: Callable[..., None], model: type[Options]) -> None:
    """Have Typer pass one option for each field of `model` in the command's `**options`."""
    context, *own, _ = inspect.signature(command).parameters.values()
    fields = (_parameter(name, field) for name, field in model.option_fields().items())
    parameters = [context, *fields, *own]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = model.__doc__
