"""The `cwb.merge` record in a result's header, and configurations that users keep."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from engine import VERSION
from engine.errors import StudioError, explain_invalid, reading
from engine.files.model import open_model
from engine.files.texts import parse_json, read_text
from engine.methods.cwb.grid import SweepGrid
from engine.methods.cwb.settings import Settings

RECORD_KEY = "cwb.merge"
SCHEMA_VERSION = 1  # of records and of configurations

_MAX_CONFIG_BYTES = 1_000_000


class Record(BaseModel):
    """How a file was made. It holds names, never paths."""

    schema_version: int = SCHEMA_VERSION
    generator: dict[str, str] = {"name": "consensus-studio", "version": VERSION}
    operation: str
    source_models: list[str]
    effective_cwb_settings: Settings | None  # a stack or a bake has none
    merge_options: dict[str, Any]
    filters: dict[str, Any] | None = None

    def text(self) -> str:
        fields = self.model_dump(mode="json", exclude_none=True)
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def _read_table(path: Path) -> Any:
    if path.suffix.lower() not in {".json", ".toml"}:
        is_model = path.suffix.lower() == ".safetensors" or path.is_dir()
        if is_model and (text := open_model(path).metadata.get(RECORD_KEY)):
            return parse_json(text)
        raise StudioError(
            f"{path}: is no merged model with a {RECORD_KEY} record, and a file of settings "
            "must end in .json or .toml."
        )
    text = read_text(path, _MAX_CONFIG_BYTES)
    return tomllib.loads(text) if path.suffix.lower() == ".toml" else parse_json(text)


@contextmanager
def _opened(path: Path, remedy: str) -> Iterator[dict[str, Any]]:
    """Yield the table that a file holds, and explain whatever is found wrong with it."""
    try:
        with reading(path):
            table = _read_table(path)
        if not isinstance(table, dict):
            raise StudioError(f"{path}: must hold a table of settings. {remedy}")
        if (version := str(table.pop("schema_version", SCHEMA_VERSION))) != str(SCHEMA_VERSION):
            raise StudioError(
                f"{path}: has schema_version {version}, and this release reads {SCHEMA_VERSION}. "
                "Upgrade Consensus Studio."
            )
        yield table
    except ValidationError as error:
        raise StudioError(f"{path}: {explain_invalid(error)}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise StudioError(f"{path}: is not valid JSON or TOML ({error}). {remedy}") from error


def load_grid(path: Path) -> SweepGrid:
    with _opened(path, f"Give lists for any of: {', '.join(SweepGrid.model_fields)}.") as table:
        return SweepGrid.model_validate(table)


def load_config(path: Path) -> Settings:
    """Read the twelve settings from a configuration, a record, or a file that holds a record."""
    with _opened(path, "`consensus presets NAME` prints a configuration to start from.") as table:
        if "operation" in table and "effective_cwb_settings" not in table:
            raise StudioError(f"{path}: was stacked or baked, so it has no settings to reuse.")
        settings = Settings.model_validate(table.get("effective_cwb_settings", table))
    # The ComfyUI nodes name no generator, and their median is the lower middle value.
    from_nodes = "effective_cwb_settings" in table and "generator" not in table
    if from_nodes and settings.consensus_type == "median":
        return settings.model_copy(update={"consensus_type": "median_low"})
    return settings


def format_config(settings: Settings) -> str:
    """Write settings as TOML that `load_config` reads, each with its explanation."""
    lines = [f"schema_version = {SCHEMA_VERSION}"]
    for name, field in Settings.model_fields.items():
        lines += ["", f"# {field.description}", f"{name} = {json.dumps(getattr(settings, name))}"]
    return "\n".join(lines)
