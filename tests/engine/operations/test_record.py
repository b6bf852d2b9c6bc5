"""Metadata, the record, and configurations."""

import json

import pytest

from engine.errors import StudioError
from engine.operations.configuration import format_config, load_config
from tests.support import metadata_of, relatives, settings_with

A, B = ({"w": tensor} for tensor in relatives(2, 4, 6))
MEDIAN = settings_with("robust_medn")


def test_the_record_holds_names_settings_and_options(merge, tmp_path):
    merged = merge(A, B, preset="robust_medn", exclude=["x*"], glob=True, weight=[7, 3])
    text = metadata_of(merged.path)["cwb.merge"]
    record = json.loads(text)
    assert text == json.dumps(record, sort_keys=True, separators=(",", ":"))
    assert record.pop("generator")["name"] == "consensus-studio"
    assert record == {
        "schema_version": 2,
        "operation": "merge",
        "options": {
            **dict.fromkeys(["override_dtype", "force_clear_cache", "force", "dequantize"], False),
            **dict.fromkeys(["save_dtype", "device", "kind", "names"], "auto"),
            "inputs": ["in0.safetensors", "in1.safetensors"],
            "method": "cwb",
            "config": MEDIAN.model_dump(),
            "mismatch": "skip",
            "lazy_load": True,
            "weight": [7, 3],
            "exclude": ["x*"],
            "glob": True,
        },
    }
    assert str(tmp_path) not in merged.report.model_dump_json()
    assert load_config(merged.path)["config"] == MEDIAN


def test_a_configuration_replaces_the_preset(merge):
    report = merge(A, B, preset="strongdiv_medn_rn_dsc_softcb", config=MEDIAN).report
    assert (report.preset, report.settings) == (None, MEDIAN)


def test_the_nodes_median_is_the_lower_one(save):
    record = {"schema_version": 1, "effective_cwb_settings": MEDIAN.model_dump()}
    assert (
        load_config(save(A, metadata={"cwb.merge": json.dumps(record)}))["config"].consensus_type
        == "median_low"
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.toml", format_config(MEDIAN)),
        ("c.JSON", MEDIAN.model_dump_json(indent=1)),
        ("c.json", json.dumps(dict(MEDIAN) | {"schema_version": 1.0})),
        ("c.json", json.dumps(dict(MEDIAN) | {"consensus_type": "Median "})),
    ],
)
def test_configurations_as_editors_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / name) == {"config": MEDIAN}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(MEDIAN.model_dump(exclude={"power_alpha"})), "power_alpha: Field required"),
        (json.dumps(MEDIAN.model_dump() | {"alfa": 1}), "alfa: Extra inputs"),
        (json.dumps(MEDIAN.model_dump() | {"power_alpha": -1}), "power_alpha: .* greater than"),
        (
            json.dumps(MEDIAN.model_dump() | {"global_scale": float("nan")}),
            "global_scale: .*finite",
        ),
        (json.dumps(MEDIAN.model_dump() | {"schema_version": 3}), "Upgrade"),
        ("[]", "must hold a table"),
        ("{", "not valid"),
    ],
)
def test_bad_configurations_are_refused(tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(StudioError, match=f"c.json: .*{cause}"):
        load_config(tmp_path / "c.json")


def test_metadata_is_made_true_for_the_result(merge, save, tmp_path):
    kept = {"config": "{}", "ss_base_model_version": "sdxl", "modelspec.prediction_type": "v"}
    stale = ["sshs_model_hash", "modelspec.hash_sha256", "modelspec.date", "ss_steps", "workflow"]
    first = kept | dict.fromkeys([*stale, "modelspec.title", "ss_output_name"], "old")
    first |= {"modelspec.trigger_phrase": "cat, dog", "ss_tag_frequency": '{"set":{"cat":2}}'}
    second = {
        "modelspec.trigger_phrase": "dog,fox",
        "ss_tag_frequency": '{"set":{"cat":1,"fox":4}}',
    }
    second |= {"modelspec.license": "MIT", "modelspec.prediction_type": "epsilon", "own": "x"}
    merged = merge(save(A, metadata=first), save(B, metadata=second), output=tmp_path / "new")
    metadata = metadata_of(merged.path)
    del metadata["cwb.merge"]
    assert json.loads(metadata.pop("ss_tag_frequency")) == {"set": {"cat": 3, "fox": 4}}
    assert metadata == kept | {
        "format": "pt",
        "modelspec.title": "new",
        "ss_output_name": "new",
        "modelspec.merged_from": "in0.safetensors, in1.safetensors",
        "modelspec.trigger_phrase": "cat, dog, fox",
        "modelspec.license": "MIT",
    }
    assert "differ in modelspec.prediction_type" in merged.warnings


def test_what_changes_inference_comes_from_the_inputs_that_count(merge, save):
    key, factor = "modelspec.prediction_type", "reference_downscale_factor"
    plain, first = save(A, metadata={key: "epsilon"}), save(B, metadata={key: "v", factor: "2"})
    assert metadata_of(merge(plain, first).path)[factor] == "2"
    assert metadata_of(merge(plain, first, weight=[1e-6, 1]).path)[key] == "v"
    with pytest.raises(StudioError, match=f"different values of {factor}"):
        merge(first, save(A, metadata={factor: "1"}))
