"""A command's options, made from the fields of its request."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from engine.errors import explain_invalid
from engine.operations.record import load_config, load_grid

Request = TypeVar("Request", bound=BaseModel)

# Fields that are given as the file to read them from.
_LOADERS: dict[str, Callable[[Path], BaseModel]] = {"config": load_config, "sweep_grid": load_grid}
POSITIONAL = {"inputs": "INPUT...", "checkpoint": "CHECKPOINT"}
_SHORT_FLAGS = {"output": ["-o"]}
_METAVARS = {
    **dict.fromkeys(["boundary_reference", "lora", "module"], "FILE"),
    "guide": "VIDEO",
    "reference": "IMAGE",
    "model": "REPO_OR_FOLDER",
    "output": "OUT",
    "preset": "NAME",
    "weight": "W",
    "exclude": "PATTERN",
    "discard": "PATTERN",
    "strength": "S",
    "strength_for": "PATTERN=S",
    "rank": "N",
}


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind: Any = Path | None if name in _LOADERS else field.annotation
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
            metavar="FILE" if name in _LOADERS else _METAVARS.get(name),
            show_default=bool(default),
            readable=False,
        )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def with_request(model: type[Request]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command one option for each field of `model`.

    Its first two parameters receive the request, and the files of settings that went into it.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(**values: Any) -> None:
            fields = {name: values.pop(name) for name in model.model_fields}
            files = {name: fields[name] for name in _LOADERS if fields.get(name)}
            fields |= {name: _LOADERS[name](path) for name, path in files.items()}
            try:
                request = model(**{name: v for name, v in fields.items() if v is not None})
            except ValidationError as error:
                raise typer.BadParameter(explain_invalid(error)) from error
            command(request, list(files.values()), **values)

        own = list(inspect.signature(command).parameters.values())[2:]
        parameters = [_parameter(name, field) for name, field in model.model_fields.items()] + own
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, model.__doc__
        return run

    return decorate
