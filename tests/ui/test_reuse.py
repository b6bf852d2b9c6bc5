"""`--config` with a merged file, and which method the options choose."""

import json

import pytest

from engine import VERSION
from engine.errors import StudioError
from engine.methods.registry import methods_for
from tests.loras import lora, pair
from tests.support import metadata_of, relatives, settings_with

MODELS = [{"a.weight": t, "b.weight": t + 1, "c.weight": t + 2} for t in relatives(2, 4, 6)]
LORAS = [lora({"x": pair(seed=seed), "y": pair(seed=seed + 2)}) for seed in (0, 1)]


@pytest.fixture
def run(cli, save, tmp_path):
    def merge(inputs, name, *options):
        paths = [save(tensors, f"{i}.safetensors") for i, tensors in enumerate(inputs)]
        result = cli("merge", *paths, "-o", tmp_path / name, *options)
        assert result.exit_code == 0, result.output
        return tmp_path / f"{name}.safetensors"

    return merge


def options_of(path):
    return json.loads(metadata_of(path)["cwb.merge"])["options"]


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (
            MODELS,
            "--weight 0.7 --weight 0.3 --preset robust_medn --exclude b.* --discard c* --glob",
        ),
        (MODELS, "--weight 0 --weight 1 --save-dtype bf16 --override-dtype"),
        (LORAS, "--strength 0.7 --strength -1 --strength-for y=0.1,2 --rank 3 --names comfy"),
        (LORAS, "--method delta --weight 3 --weight 1"),
        (LORAS, "--weight 3 --weight 1"),
    ],
)
def test_a_merged_file_brings_all_of_its_options(run, inputs, options):
    first = run(inputs, "first", *options.split())
    assert run(inputs, "second", "--config", first).read_bytes() == first.read_bytes()


def test_typed_options_win_even_at_their_defaults(run):
    recorded = "--weight 7 --weight 3 --mismatch error --discard c --preset selective_mean"
    first = run(MODELS, "first", *recorded.split())
    typed = "--mismatch skip --preset robust_medn --weight 1 --weight 2"
    found = options_of(run(MODELS, "second", "--config", first, *typed.split()))
    assert (found["mismatch"], found["weight"], found["discard"]) == ("skip", [1, 2], ["c"])
    assert found["config"] == dict(settings_with("robust_medn"))


def test_another_method_takes_what_it_can(run):
    first = run(LORAS, "first", "--method", "delta", "--weight", 3, "--weight", 1, "--rank", 3)
    found = options_of(run(LORAS, "second", "--config", first, "--method", "Stack"))
    assert (found["method"], found["rank"], "weight" in found) == ("stack", 3, False)


@pytest.mark.parametrize(
    ("recorded", "typed", "method"),
    [
        ("--rank 3", "--preset balanced_mean", "delta"),
        ("--rank 3", "--sweep", "components"),
        ("--strength 1 --strength 2", "--weight 1 --weight 2", "spectral"),
    ],
)
def test_an_option_that_the_recorded_method_lacks_chooses_another(run, recorded, typed, method):
    first = run(LORAS, "first", *recorded.split())
    assert options_of(run(LORAS, "second", "--config", first, *typed.split()))["method"] == method


def test_weights_for_another_number_of_inputs_name_their_file(run, cli, tmp_path):
    first = run(MODELS, "first", "--weight", 7, "--weight", 3)
    result = cli("merge", first, first, first, "-o", tmp_path / "x", "--config", first)
    assert result.exit_code == 2
    assert "first.safetensors records" in result.output


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({}, methods_for("lora")[0].name),
        ({"include_1d_diffs": True, "weight": [2, 1]}, methods_for("lora")[0].name),
        ({"strength": [1, 1]}, "stack"),
        ({"strength_for": ["x=2"], "rank": 2}, "stack"),
        ({"preset": " Neutral_sim_medn_rn"}, "components"),
        ({"sweep": True}, "components"),
        ({"mismatch": "Zeros "}, "components"),
        ({"config": dict(settings_with()) | {"consensus_type": "Mean "}}, "components"),
        ({"method": "cwb"}, "components"),
        ({"preset": "even_mean_rn_softcb"}, "delta"),
    ],
)
def test_the_options_choose_the_method(plan, options, method):
    assert plan(*LORAS, **options).report().method == method


def test_an_option_that_the_chosen_method_lacks_is_refused(plan):
    with pytest.raises(StudioError, match="--weight is not for --method stack"):
        plan(*LORAS, strength=[1, 1], weight=[1, 2])
    with pytest.raises(StudioError, match="--method stack is for LoRAs"):
        plan(*MODELS, method="stack")


def test_version(cli):
    assert cli("--version").stdout == f"consensus-studio {VERSION}\n"
