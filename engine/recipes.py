"""The one stored form of a request: a recipe, the record in a result's header, and a job."""

import json
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, Field, model_validator

from engine import VERSION

RECORD_KEY = "cwb.merge"
SCHEMA_VERSION = 2


class Recipe(BaseModel):
    """`options` are those of the operation's command, with underscores."""

    schema_version: int = Field(SCHEMA_VERSION, ge=SCHEMA_VERSION, le=SCHEMA_VERSION)
    operation: str
    options: dict[str, Any]

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        version = version_of(table)
        if version > SCHEMA_VERSION:
            raise ValueError(
                f"it has schema_version {version:g}, and this release reads up to "
                f"{SCHEMA_VERSION}. Upgrade Consensus Studio"
            )
        if version != 1:
            return table
        try:
            return _from_version_1(table) | {"schema_version": SCHEMA_VERSION}
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"a part of it is missing or damaged ({error})") from error


class Record(Recipe):
    """How a file was made. It names its inputs, and holds no path."""

    generator: dict[str, str] = {"name": "consensus-studio", "version": VERSION}
    # Names that recur in the options and stand for one file. Others that recur stand for several.
    same_file: list[str] | None = None

    def text(self) -> str:
        return json.dumps(self.model_dump(exclude_none=True), sort_keys=True, separators=(",", ":"))


def version_of(table: dict[str, Any]) -> float:
    """1, 1.0 and "1" are one version. Without a number, only a recipe is of the current one."""
    stated = table.get("schema_version", SCHEMA_VERSION if "options" in table else 1)
    try:
        return float(str(stated))
    except ValueError:
        raise ValueError(f"its schema_version, {stated}, is no number") from None


def _from_version_1(table: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had three forms: jobs, records, and configurations of the twelve settings."""
    if "options" in table:
        return table | {"options": _pin_defaults(table["operation"], dict(table["options"]))}
    if not str(table.get("operation", "cwb_")).startswith("cwb_"):
        raise ValueError("it has no table of options. Put all but the operation under [options]")
    if "operation" in table or "effective_cwb_settings" in table:
        return _record_as_recipe(table)
    settings = {name: value for name, value in table.items() if name != "schema_version"}
    return {"operation": "merge", "options": {"config": settings}}


def _pin_defaults(operation: str, options: dict[str, Any]) -> dict[str, Any]:
    """Spell out what version 1 did by default, so that its jobs repeat to the same result."""
    has_settings = options.get("preset") or options.get("config")
    if operation == "bake":
        options["rounding"] = "nearest"
    if operation == "coalesce":
        options["force"] = True  # it left out any number of rows
    if operation == "coalesce" and not has_settings:
        options["preset"] = "balanced_sim_mean"
    if operation != "merge":
        return options
    method = options.get("method", "components")
    _keep_vectors_as_they_were(options)
    if method == "components":  # which every merge stated, whatever its inputs were
        return options | {"method": "cwb"}
    if method == "delta" and not has_settings:
        options["preset"] = "even_mean_rn_softcb"
    output = options["output"]
    like_model_a = output.endswith("/") or PurePath(output).stem == "adapter_model"
    if options.get("names", "auto") == "auto" and not like_model_a:
        options["names"] = "comfy"
    return options


def _keep_vectors_as_they_were(options: dict[str, Any]) -> None:
    """Every merge stated this option, but only `delta` now does otherwise without it."""
    if not options.get("include_1d_diffs") and options.get("method") != "delta":
        options.pop("include_1d_diffs", None)


_RENAMED = {
    "mismatch_mode": "mismatch",
    "process_device": "device",
    "weights": "weight",
    "strengths": "strength",
    "exclude_patterns": "exclude",
    "discard_patterns": "discard",
    "glob_patterns": "glob",
}
# A bake stated these options of a merge, which had no effect on it.
_NOT_FOR_BAKING = {"mismatch", "override_dtype", "exclude", "discard"}


def _record_as_recipe(record: dict[str, Any]) -> dict[str, Any]:
    stated = record.get("merge_options", {}) | record.get("filters", {})
    options = {_RENAMED.get(name, name): value for name, value in stated.items()}
    options["inputs"] = record.get("source_models", [])
    if "strength_for" in options:
        options["strength_for"] = [
            f"{rule['pattern']}={','.join(map(str, rule['strengths']))}"
            for rule in options["strength_for"]
        ]
    if "effective_cwb_settings" in record:
        options["config"] = settings = dict(record["effective_cwb_settings"])
        # The ComfyUI nodes name no generator, and their median is the lower middle value.
        if "generator" not in record and settings.get("consensus_type") == "median":
            settings["consensus_type"] = "median_low"
    _keep_vectors_as_they_were(options)
    operation = "merge"
    if record.get("operation") == "cwb_bake":
        operation, options["rounding"] = "bake", "nearest"
        options = {name: v for name, v in options.items() if name not in _NOT_FOR_BAKING}
    elif "coalescing" in options:
        operation = "coalesce"
        options |= options.pop("coalescing") | {"force": True}  # it left out any number of rows
    else:
        is_lora = record.get("operation") == "cwb_lora_merge"
        options.setdefault("method", "components" if is_lora else "cwb")
    return {"operation": operation, "options": options, "generator": record.get("generator", {})}
