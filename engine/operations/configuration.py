"""The files that users keep settings in: configurations, recipes, sweep grids and merged files."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.errors import StudioError, explain_invalid, reading
from engine.files.model import open_model
from engine.files.names import is_safetensors
from engine.files.source import InputPath, Location, input_path
from engine.files.texts import parse_json, read_text
from engine.methods.choice import WEIGHT_RULES, WEIGHTS, MethodChoice, takes
from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.settings import Settings
from engine.methods.protocol import Method
from engine.methods.registry import METHODS
from engine.operations.merge.request import MachineOptions, MergeInputOptions
from engine.options import tidy_choices
from engine.recipes import RECORD_KEY, Recipe, Record, version_of

_MAX_CONFIG_BYTES = 1_000_000
# These concern the files or the machine of the merge that made a record.
_NOT_REUSED = {
    *("inputs", "output", "overwrite", "boundary_reference", "base", "take"),
    *MergeInputOptions.option_fields(),
    *MachineOptions.option_fields(),
}
_TEXT_SUFFIXES = {".json", ".toml"}


class LoadedRecipe(Recipe):
    is_result: bool  # it is the record in a header, and no file that someone wrote
    same_file: tuple[str, ...] = ()  # as in `Record`


def _read_table(path: InputPath) -> Any:
    suffix = path.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        text = read_text(path, _MAX_CONFIG_BYTES)
        return tomllib.loads(text) if suffix == ".toml" else parse_json(text)
    is_model = is_safetensors(path) or path.is_dir()
    if is_model and (record := open_model(path).metadata.get(RECORD_KEY)):
        return parse_json(record)
    raise StudioError(
        f"{path}: is no merged model with a {RECORD_KEY} record, and a file of settings "
        "must end in .json or .toml."
    )


@contextmanager
def _opened(path: InputPath, remedy: str) -> Iterator[dict[str, Any]]:
    """Yield the table that a file holds, and explain whatever is found wrong with it."""
    try:
        with reading(path):
            table = _read_table(path)
        if not isinstance(table, dict):
            raise StudioError(f"{path}: must hold a table of settings. {remedy}")
        yield table
    except ValidationError as error:
        raise StudioError(f"{path}: {explain_invalid(error)}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise StudioError(f"{path}: is not valid JSON or TOML ({error}). {remedy}") from error


def load_grid(path: Path) -> SweepGrid:
    with _opened(path, f"Give lists for any of: {', '.join(SweepGrid.model_fields)}.") as table:
        if version_of(table) == 1:
            table.pop("schema_version", None)
        return SweepGrid.model_validate(tidy_choices(SweepGrid, table))


def load_config(path: Path, *, lacks_base: bool = False) -> dict[str, Any]:
    """The options that a configuration or a merged file brings to another merge.

    A base does not come along, so a merge that `lacks_base` cannot repeat one that had it."""
    with _opened(path, "`consensus presets NAME` prints a configuration to start from.") as table:
        recipe = Recipe.model_validate(table)
        if recipe.operation not in {"merge", "coalesce"}:
            raise StudioError(f"{path}: was made by {recipe.operation}, not by a merge.")
        if lacks_base and (base := recipe.options.get("base")):
            raise StudioError(
                f"{path}: merged differences from {base}. Give --base for your inputs or, to "
                "merge them whole, a --method."
            )
        options = {name: v for name, v in recipe.options.items() if name not in _NOT_REUSED}
        if "config" in options:
            options["config"] = Settings.model_validate(tidy_choices(Settings, options["config"]))
        return options


def load_recipe(location: Location) -> LoadedRecipe:
    """A recipe file, or a result's record without what concerned the machine that made it."""
    path = input_path(location)
    with _opened(path, "`consensus docs recipes` shows the form of a recipe.") as table:
        recipe, is_result = Recipe.model_validate(table), path.suffix.lower() not in _TEXT_SUFFIXES
        stray = sorted(table.keys() - Record.model_fields.keys())
        if stray and version_of(table) > 1:
            raise StudioError(f"{path}: has {stray[0]} outside its options. Move it there.")
        left_out = MachineOptions.option_fields() if is_result else {}
        options = {name: v for name, v in recipe.options.items() if name not in left_out}
        return LoadedRecipe(
            operation=recipe.operation,
            options=options,
            is_result=is_result,
            same_file=table.get("same_file", ()),
        )


def _method_in_force(given: Mapping[str, Any], reused: Mapping[str, Any]) -> type[Method] | None:
    """The typed method, or the recorded one, or else one that takes the typed options."""
    recorded = METHODS.get(str(reused.get("method")))
    if "method" in given or recorded is None:
        return METHODS.get(given.get("method", ""))
    typed = {name: v for name, v in given.items() if name in MethodChoice.option_fields()}
    outside = [name for name in (WEIGHTS, WEIGHT_RULES) if name in given]
    if all(takes(recorded, name) for name in (*typed, *outside)):
        return recorded
    try:
        return type(MethodChoice.model_validate(typed).choose(recorded.kinds[0], outside))
    except ValueError:
        return recorded  # and the request says what does not suit it


def beneath(given: Mapping[str, Any], reused: Mapping[str, Any]) -> dict[str, Any]:
    """Fill `given` options up with those of `load_config` that they do not override."""
    kept = dict(reused)
    if "preset" in given and len(reused) > 1:  # a bare configuration replaces a preset
        kept.pop("config", None)
    if "ratio" in given or WEIGHTS in given:  # each replaces the other
        kept = {name: v for name, v in kept.items() if name not in {"ratio", WEIGHTS}}
    if method := _method_in_force(given, reused):
        optional = {WEIGHTS, WEIGHT_RULES, *MethodChoice.option_fields()}
        kept = {name: v for name, v in kept.items() if name not in optional or takes(method, name)}
        kept["method"] = method.name
        if "ratio" in given and not method.takes_weights:
            kept.pop("strength", None)
    return kept | dict(given)


def format_config(settings: Settings) -> str:
    """Write settings as TOML that `load_config` reads, each with its explanation."""
    lines = ["schema_version = 1"]
    for name, field in Settings.model_fields.items():
        lines += ["", f"# {field.description}", f"{name} = {json.dumps(getattr(settings, name))}"]
    return "\n".join(lines)
