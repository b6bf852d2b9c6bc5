"""A result's header metadata: Model A's, less whatever is no longer true."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from pydantic import TypeAdapter

from engine.errors import StudioError
from engine.files.header import TensorSpec
from engine.files.texts import parse_json

Metadata = Mapping[str, str]

# These describe one parent. Web UIs trust a stored hash, and diffusers applies a stored alpha.
_HASH_PREFIXES = ("sshs_", "modelspec.hash")
_ALPHAS = ("lora_adapter_metadata", "lora_alpha", "network_alpha", "alpha")
_STALE_PREFIXES = ("ss_", "sd_merge_", *_HASH_PREFIXES)
_STALE = {
    *("modelspec.date", "modelspec.thumbnail", "mecha_recipe", "workflow", "prompt"),
    *_ALPHAS,
}
_DOWN_FACTORS = (".lora_down.weight", ".lora_A.weight")
_FAMILY_FIELDS = {"ss_base_model_version", "ss_v2"}
_TITLES = ("ss_output_name", "modelspec.title")
_LISTS = {"modelspec.trigger_phrase": ",", "modelspec.license": ";"}
_REFERENCE_FACTORS = ("reference_downscale_factor", "reference_temporal_scale_factor")
_PREDICTION = "modelspec.prediction_type"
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
    merged |= {key: title for key in _TITLES if key in anchor}
    if any(key.startswith("modelspec.") for key in anchor):
        merged["modelspec.merged_from"] = ", ".join(names)
    for key, separator in _LISTS.items():
        items = (item.strip() for s in sources for item in s.get(key, "").split(separator))
        distinct = dict.fromkeys(filter(None, items))
        if distinct:
            merged[key] = f"{separator} ".join(distinct)
    tags = _combined_tags(sources)
    if tags:
        merged["ss_tag_frequency"] = json.dumps(tags)
    # Transformers 4 refuses a file that has metadata without this.
    merged.setdefault("format", "pt")
    return merged


def converted_metadata(source: Metadata, tensors: Sequence[TensorSpec]) -> dict[str, str]:
    """A converted file is still the one that was trained. Only hashes and sizes are outdated."""
    kept = {
        key: value
        for key, value in source.items()
        if key not in _ALPHAS and not key.startswith(_HASH_PREFIXES)
    }
    sizes = kept.keys() & {"ss_network_dim", "ss_network_alpha"}
    ranks = {t.shape[0] for t in tensors if t.name.endswith(_DOWN_FACTORS) and t.shape}
    if ranks:
        # Our alphas are the ranks, and "Dynamic" is kohya's word for ranks that differ.
        kept |= dict.fromkeys(sizes, str(min(ranks)) if len(ranks) == 1 else "Dynamic")
    return {"format": "pt", **kept}


def settle_inference(
    metadata: dict[str, str], stated: Sequence[tuple[str, Metadata]], *, force: bool
) -> list[str]:
    """Set the fields that change inference as the named inputs state them. Returns warnings."""
    warnings = []
    for key in (*_REFERENCE_FACTORS, _PREDICTION):
        values = [inference_setting(source, key) for _, source in stated]
        distinct = list(dict.fromkeys(value for value in values if value))
        listed = ", ".join(
            f"{n}: {v or 'not set'}" for (n, _), v in zip(stated, values, strict=True)
        )
        # A LoRA that takes no reference has no say, while every model predicts something.
        chosen = values[0] if key == _PREDICTION else next(iter(distinct), None)
        if len(distinct) > 1 and key != _PREDICTION and not force:
            raise StudioError(
                f"{stated[0][0]}: the inputs were trained with different values of {key} "
                f"({listed}), and a file has one. Choose inputs that agree, or add --force."
            )
        if any(value != chosen for value in distinct):
            warnings.append(f"The inputs differ in {key} ({listed}). The result follows the first.")
        metadata.pop(key, None)
        if chosen:
            metadata[key] = chosen
            # Loaders read the plain name, and the trainer's own tools the other.
            if any(f"ss_{key}" in source for _, source in stated):
                metadata[f"ss_{key}"] = chosen
    return warnings
