"""From a stored recipe to a request. A recipe says what to make, but never where it goes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from string import ascii_uppercase
from typing import Any

from pydantic import Field, ValidationError

from engine.errors import StudioError, explain_invalid
from engine.files.references import Reference, is_on_hub, parse_location
from engine.files.source import Location
from engine.jobs.paths import label_of
from engine.operations.configuration import LoadedRecipe
from engine.operations.outputs import user_path
from engine.options import Options
from engine.tasks import Request
from ui.operations import OPERATIONS

# Only the person who runs a recipe decides these.
_NOT_FROM_RECIPES = {"output", "overwrite", "yes"}


class RunRequest(Options):
    """Run a recipe, or make one of our results again."""

    recipe: Location = Field(description="A TOML or JSON recipe, or a model that we wrote.")
    output: str = Field(min_length=1, description="What to write, as for the recipe's command.")
    input: tuple[str, ...] = Field(
        (),
        description="Use FILE in place of an input, which is named by its letter, its option "
        "(such as base or vae) or its file name.",
    )
    overwrite: bool = Field(False, description="Replace an existing output. Inputs never are.")


def _parse_swaps(entries: Sequence[str]) -> dict[str, Location]:
    swaps: dict[str, Location] = {}
    for entry in entries:
        name, _, file = entry.partition("=")
        if not (name and file) or name in swaps:
            raise StudioError(f"--input {entry}: give each input once, in the form B=FILE.")
        swaps[name] = parse_location(user_path(file))
    return swaps


def _file_options(model: type[Request]) -> list[str]:
    """The options that hold one input, such as `base`."""
    kinds = Location, Location | None, Location.__origin__  # type: ignore[attr-defined]
    return [name for name, field in model.option_fields().items() if field.annotation in kinds]


def _beside(recipe: Location, path: Path) -> Location:
    if isinstance(recipe, Reference):
        return parse_location("/".join([recipe.rpartition("/")[0], path.as_posix()]))
    here = Path(str(recipe))
    return (here.resolve() if here.name in {"", ".."} else here).parent / path


def _place(stated: Location, recipe: Location, *, is_result: bool) -> Location:
    """Where an input should be. A header names files, and cannot point to other places."""
    if is_result:
        name = PureWindowsPath(str(stated)).name
        return _beside(recipe, Path("unnamed" if name in {"", ".."} else name))
    if isinstance(stated, Path):
        path = user_path(stated)
        return path if path.is_absolute() else _beside(recipe, path)
    return stated


def _swap_by_role(
    options: dict[str, Any], model: type[Request], swaps: Mapping[str, Location]
) -> dict[Location, Location]:
    """Put a stand-in into `options` for each swap that names a letter, option or part.

    Returns the file that each stand-in stands for."""
    inputs = options.get("inputs", [])
    taken = options["take"] if isinstance(options.get("take"), list) else []
    takes_letters = "inputs" in model.option_fields() and isinstance(inputs, list)
    files: dict[Location, Location] = {}
    for name in sorted(swaps, key=str.upper):
        stand_in, option = Reference(f"input://{name}"), name.replace("-", "_")
        if takes_letters and name.upper() in list(ascii_uppercase[: len(inputs) + 1]):
            index = ascii_uppercase.index(name.upper())
            inputs = options["inputs"] = [*inputs[:index], stand_in, *inputs[index + 1 :]]
        elif option in _file_options(model):
            options[option] = stand_in
        elif len(parts := [item for item in taken if str(item).startswith(f"{name}=")]) == 1:
            taken = options["take"] = [f"{name}={stand_in}" if t in parts else t for t in taken]
        else:
            continue
        files[stand_in] = swaps[name]
    return files


def _roles(request: Request) -> list[tuple[str, Location]]:
    """Each input, with what `--input` calls it."""
    options = request.options()
    roles = list(zip(ascii_uppercase, options.get("inputs", ()), strict=False))
    roles += [(name, options[name]) for name in _file_options(type(request)) if options[name]]
    labels = [part.label for part in options.get("take", ())]
    for part in options.get("take", ()):
        is_alone = labels.count(part.label) == 1
        roles.append((part.label if is_alone else part.location.name, part.location))
    named = [path for _, path in roles]
    return roles + [(path.name, path) for path in request.paths() if path not in named]


def _find_inputs(
    request: Request,
    run: RunRequest,
    given: Mapping[Location, Location],
    exists: Callable[[Location], bool],
    recipe: LoadedRecipe,
) -> dict[Location, Location]:
    """Where the inputs are that were not `given`. One error names all that cannot be found."""
    is_result = recipe.is_result
    wanted = [(role, path) for role, path in _roles(request) if path not in given]
    places = {path: _place(path, run.recipe, is_result=is_result) for _, path in wanted}
    taken = [places[path] for _, path in wanted]
    faults = {}
    for role, path in wanted:
        place = places[path]
        # Files from different folders may have had one name, such as model.safetensors.
        is_shared = taken.count(place) > 1 and path.name not in recipe.same_file
        if is_result and (is_shared or place == run.recipe):
            faults[role] = f"{role} ({path.name}, a name that it has for several files)"
        elif (is_result or not is_on_hub(place)) and not exists(place):
            faults[role] = f"{role} ({label_of(place)})"
    if faults:
        flags = " ".join(f"--input {role}=FILE" for role in faults)
        raise StudioError(
            f"{label_of(run.recipe)}: cannot find input {', '.join(faults.values())}. "
            f"Say where it is: {flags}"
        )
    return places


def request_for(
    run: RunRequest, recipe: LoadedRecipe, exists: Callable[[Location], bool]
) -> Request:
    """The request of the recipe's operation. `exists` says whether the user can reach an input."""
    label = label_of(run.recipe)
    runnable = [name for name, operation in OPERATIONS.items() if operation.filing]
    if recipe.operation not in runnable:
        raise StudioError(
            f"{label}: a recipe cannot {recipe.operation!r}. "
            f"Set its operation to one of: {', '.join(runnable)}."
        )
    model, swaps = OPERATIONS[recipe.operation].request_type, _parse_swaps(run.input)
    options = {name: v for name, v in recipe.options.items() if name not in _NOT_FROM_RECIPES}
    given = _swap_by_role(options, model, swaps)
    try:
        request: Request = model.model_validate(
            options | {"output": run.output, "overwrite": run.overwrite}
        )
    except ValidationError as error:
        raise StudioError(
            f"{label}: {explain_invalid(error)}. Correct the recipe, or give its inputs as "
            f"--input A=FILE. `consensus {recipe.operation} --help` lists the options."
        ) from error
    for name in swaps.keys() - {stand_in.name for stand_in in given}:
        named = [path for path in request.paths() if name in {path.name, str(path)}]
        if len(named) != 1:
            roles = ", ".join(role for role, _ in _roles(request))
            raise StudioError(f"--input {name}: names no single input of {label}. It has {roles}.")
        given[named[0]] = swaps[name]
    found = _find_inputs(request, run, given, exists, recipe)
    return request.relocated(found | given)
