"""The `cwb.merge` record in a result's header, and configurations that users keep."""

import json
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from engine import VERSION
from engine.cwb.settings import Settings
from engine.errors import StudioError, explain_invalid, reading
from engine.files.model import open_model

RECORD_KEY = "cwb.merge"
SCHEMA_VERSION = 1  # of records and of configurations

_MAX_CONFIG_BYTES = 1_000_000


class Record(BaseModel):
    """How a file was made. It holds names, never paths."""

    schema_version: int = SCHEMA_VERSION
    generator: dict[str, str] = {"name": "consensus-studio", "version": VERSION}
    operation: str
    source_models: list[str]
    effective_cwb_settings: Settings
    merge_options: dict[str, Any]
    filters: dict[str, Any] | None = None

    def text(self) -> str:
        fields = self.model_dump(mode="json", exclude_none=True)
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def _read_table(path: Path) -> Any:
    if path.suffix.lower() not in {".json", ".toml"}:
        if text := open_model(path).metadata.get(RECORD_KEY):
            return from_json(text)
        raise StudioError(
            f"{path}: has no {RECORD_KEY} record. Give a merged file, or a .json or .toml file."
        )
    with reading(path):
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise StudioError(f"{path}: is over 1 MB. Give a file with the twelve settings.")
        text = path.read_text(encoding="utf-8-sig")
    return tomllib.loads(text) if path.suffix.lower() == ".toml" else from_json(text)


def load_config(path: Path) -> Settings:
    """Read the twelve settings from a configuration, a record, or a file that holds a record."""
    remedy = "`consensus presets NAME` prints a configuration to start from."
    try:
        table = _read_table(path)
        if not isinstance(table, dict):
            raise StudioError(f"{path}: must hold a table of the twelve settings. {remedy}")
        if (version := table.pop("schema_version", SCHEMA_VERSION)) != SCHEMA_VERSION:
            raise StudioError(
                f"{path}: has schema_version {version!r}, and this release reads {SCHEMA_VERSION}. "
                "Upgrade Consensus Studio."
            )
        settings = Settings.model_validate(table.get("effective_cwb_settings", table))
    except ValidationError as error:
        raise StudioError(f"{path}: {explain_invalid(error)}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise StudioError(f"{path}: is not valid UTF-8 JSON or TOML ({error}). {remedy}") from error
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
