"""A result's header metadata: Model A's, less whatever is no longer true."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from pydantic import TypeAdapter

from engine.files.texts import parse_json

Metadata = Mapping[str, str]

# These describe one parent. Web UIs trust a stored hash, and diffusers applies a stored alpha.
_STALE_PREFIXES = ("ss_", "sshs_", "modelspec.hash", "sd_merge_")
_STALE = {
    *("modelspec.date", "modelspec.thumbnail", "mecha_recipe", "workflow", "prompt"),
    *("lora_adapter_metadata", "lora_alpha", "network_alpha", "alpha"),
}
_FAMILY_FIELDS = {"ss_base_model_version", "ss_v2"}
_TITLES = ("ss_output_name", "modelspec.title")
_LISTS = {"modelspec.trigger_phrase": ",", "modelspec.license": ";"}
_REFERENCE_FACTORS = ("reference_downscale_factor", "reference_temporal_scale_factor")
_CHANGE_INFERENCE = (*_REFERENCE_FACTORS, "modelspec.prediction_type")
_TAGS = TypeAdapter(dict[str, dict[str, int]])


def inference_setting(metadata: Metadata, key: str) -> str | None:
    """A field that changes inference. Trainers of kohya's line put `ss_` before its name."""
    value = metadata.get(key) or metadata.get(f"ss_{key}")
    return None if value == "None" else value


def _combined_tags(sources: Sequence[Metadata]) -> dict[str, Counter[str]]:
    folders: dict[str, Counter[str]] = {}
    for source in sources:
        try:
            tags = _TAGS.validate_python(parse_json(source.get("ss_tag_frequency", "{}")))
        except ValueError:
            continue  # no program can show these either
        for folder, counts in tags.items():
            folders.setdefault(folder, Counter()).update(counts)
    return folders


def merge_metadata(sources: Sequence[Metadata], names: Sequence[str], title: str) -> dict[str, str]:
    """Edit the first source's metadata for a result called `title`."""
    anchor = sources[0]
    merged = {
        key: value
        for key, value in anchor.items()
        if key in _FAMILY_FIELDS or not (key in _STALE or key.startswith(_STALE_PREFIXES))
    }
    for key in _REFERENCE_FACTORS:
        if factor := inference_setting(anchor, key):
            # Loaders read the plain name, and the trainer's own tools the other.
            merged |= {name: factor for name in (key, f"ss_{key}") if name == key or name in anchor}
    merged |= {key: title for key in _TITLES if key in anchor}
    if any(key.startswith("modelspec.") for key in anchor):
        merged["modelspec.merged_from"] = ", ".join(names)
    for key, separator in _LISTS.items():
        items = (item.strip() for s in sources for item in s.get(key, "").split(separator))
        if distinct := dict.fromkeys(filter(None, items)):
            merged[key] = f"{separator} ".join(distinct)
    if tags := _combined_tags(sources):
        merged["ss_tag_frequency"] = json.dumps(tags)
    # Transformers 4 refuses a file that has metadata without this.
    merged.setdefault("format", "pt")
    return merged


def metadata_warnings(sources: Sequence[Metadata], names: Sequence[str]) -> list[str]:
    """Warn where inputs disagree on something that changes inference."""
    warnings = []
    for key in _CHANGE_INFERENCE:
        values = [inference_setting(source, key) for source in sources]
        if len({value for value in values if value}) > 1 or (any(values) and not values[0]):
            stated = ", ".join(f"{n}: {v or 'not set'}" for n, v in zip(names, values, strict=True))
            warnings.append(f"The inputs differ in {key} ({stated}). The result follows Model A.")
    return warnings
