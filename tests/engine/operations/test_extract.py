"""A LoRA from a fine-tune and its base."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.execution.executor import execute
from engine.numerics.truncation import truncate_matrix
from engine.operations.extract.plan import plan_extract
from engine.operations.extract.request import ExtractRequest
from tests.conftest import Merged
from tests.engine.operations.test_namings import (
    UNET,
    as_diffusers,
    comfy_model,
    prefixed,
    sdxl_checkpoint,
)
from tests.loras import change, changes, lora, pair
from tests.support import assert_near, metadata_of, noise


@pytest.fixture
def extract(save, tmp_path):
    def run(tuned, base, output="lora", **options):
        tuned, base = (save(x) if isinstance(x, dict) else x for x in (tuned, base))
        request = ExtractRequest(
            inputs=[tuned], base=base, output=f"{tmp_path}/{output}", overwrite=True, **options
        )
        planned = plan_extract(request)
        return Merged(planned.destination.path, execute(planned))

    return run


def with_spectrum(values, rows):
    left, right = (torch.linalg.qr(noise(n, len(values), seed=n))[0] for n in (rows, len(values)))
    return left * values @ right.T


def assert_same_weights(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_near(found[name], tensor, tolerance)


SPECTRA = {
    "flat": lambda: noise(900, 700),
    "decaying": lambda: with_spectrum(torch.arange(1, 701.0) ** -0.5, 900),
    "repeated": lambda: torch.diag((torch.arange(700) < 90).float()),
    "a step": lambda: with_spectrum(torch.where(torch.arange(700) < 70, 1.0, 0.8), 900),
    "three columns": lambda: noise(900, 700) * (torch.arange(700) < 3),
    "tiny": lambda: 1e-9 * noise(700, 900),
}


@pytest.mark.parametrize("kind", SPECTRA)
def test_a_cut_keeps_99_percent_of_what_a_full_svd_does(kind):
    matrix = SPECTRA[kind]()
    energies = torch.linalg.svdvals(matrix.double()).square()
    for rank in (1, 16, 64, 150):
        cut = truncate_matrix(matrix.numpy(), rank)
        assert cut.up.shape[1] == len(cut.down) == rank
        kept = energies.sum() - (matrix.double() - torch.tensor(cut.up @ cut.down)).square().sum()
        assert kept >= 0.99 * energies[:rank].sum()
        assert cut.kept == pytest.approx(float(kept), rel=1e-3)


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_energy_gives_each_layer_its_own_rank(extract, share):
    deltas = {name: SPECTRA[name]() for name in ("flat", "decaying")}
    base = {f"{name}.weight": noise(900, 700, seed=5) for name in deltas}
    result = extract({n: t + deltas[n[:-7]] for n, t in base.items()}, base, energy=share)
    for layer in result.report.pairs:
        delta, found = deltas[layer.name], changes(result.tensors)[layer.name]
        shares = torch.linalg.svdvals(delta).square().cumsum(0) / delta.square().sum()
        least = int((shares < share).sum()) + 1
        assert least <= layer.rank <= 1.02 * least + 1
        kept = 1 - float((delta - found).square().sum() / delta.square().sum())
        assert kept >= share
        assert layer.kept == pytest.approx(kept, abs=1e-4)


def test_a_baked_lora_is_found_again_and_the_rest_is_left_out(extract, bake):
    base = {"a.weight": noise(400, 300), "b.weight": noise(5, 6), "c.weight": noise(8, 4, 3, 3)}
    base |= {"a.bias": noise(400), "norm.weight": noise(7), "ids": torch.arange(3)}
    factors = pair(400, 300, rank=5)
    tuned = bake(base, lora({"a": factors}) | {"norm.diff": torch.ones(7)}).path
    result = extract(tuned, base, rank=8)
    assert result.tensors.keys() == {"a.lora_A.weight", "a.lora_B.weight", "norm.diff"}
    assert_near(changes(result.tensors)["a"], change(*factors), 1e-4)
    assert_near(result["norm.diff"], torch.ones(7))
    assert (result.report.kept, result.report.unchanged) == (1, 3)


@pytest.mark.parametrize("family", ["flux", "sd15", "wan"])
def test_baking_gives_the_fine_tune_back_from_any_naming(extract, bake, save, family):
    models = [{n: t.float() for n, t in comfy_model(family, seed).items()} for seed in range(2)]
    tuned, base = (save(prefixed(UNET, model)) for model in models)
    other_tuned, other_base = (save(as_diffusers(family, model)) for model in models)
    for inputs, names in (((tuned, other_base), "kohya"), ((other_tuned, base), "auto")):
        result = extract(*inputs, rank=64, names=names)
        assert result.report.left_out == {}
        assert_same_weights(bake(base, result.path).tensors, load_file(tuned))


def test_diffusers_names_have_diffusers_rows_and_no_direct_changes(extract):
    tuned, base = ({n: t.float() for n, t in comfy_model("flux", s).items()} for s in range(2))
    result = extract(prefixed(UNET, tuned), prefixed(UNET, base), names="diffusers")
    tuned, base = as_diffusers("flux", tuned), as_diffusers("flux", base)
    expected = {f"transformer.{n[:-7]}": t - base[n] for n, t in tuned.items() if t.ndim == 2}
    assert_same_weights(changes(result.tensors), expected)
    assert len(result.tensors) == 2 * len(expected)
    assert "diffusers names cannot hold it" in result.warnings


def test_text_encoders_are_included_and_a_changed_vae_is_named(extract, bake):
    clip = "conditioner.embedders.0.transformer.text_model.encoder.layers.0.mlp.fc1.weight"
    tuned, base = (
        {n: t.float() for n, t in sdxl_checkpoint(seed).items()} | {clip: noise(6, 4, seed=seed)}
        for seed in range(2)
    )
    result = extract(tuned, base, rank=64)
    found = changes(result.tensors)
    assert_near(found["lora_te1_text_model_encoder_layers_0_mlp_fc1"], tuned[clip] - base[clip])
    assert "lora_te2_text_model_encoder_layers_0_self_attn_k_proj" in found
    vae = {name: base[name] for name in base if name.startswith("first_stage_model.")}
    assert result.report.left_out.keys() == vae.keys()
    assert_same_weights(bake(base, result.path).tensors, tuned | vae)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_peft_loads_a_language_models_lora(extract, bake, tmp_path, kind):
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 24}
    config = AutoConfig.for_model(kind, tie_word_embeddings=False, **sizes)
    tuned, base = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    tuned.save_pretrained(tmp_path / "tuned")
    base.save_pretrained(tmp_path / "base")
    folders = tmp_path / "tuned", tmp_path / "base"
    merged = PeftModel.from_pretrained(base, extract(*folders, "peft/").path).merge_and_unload()
    assert_same_weights(merged.state_dict(), tuned.state_dict())
    baked = bake(folders[1], extract(*folders).path).tensors
    assert_same_weights(baked, load_file(folders[0] / "model.safetensors"))


def test_a_layer_that_was_only_saved_in_another_dtype_has_not_changed(extract):
    base = {"a.weight": noise(6, 5), "b.weight": noise(6, 5, seed=1)}
    tuned = {"a.weight": base["a.weight"].half(), "b.weight": noise(6, 5, seed=2).half()}
    for result in (extract(tuned, base), extract(base, tuned)):
        assert [layer.name for layer in result.report.pairs] == ["b"]


def test_the_bytes_do_not_depend_on_threads(extract, save, monkeypatch):
    models = [
        save({f"l{i}.weight": noise(300, 400, seed=9 * seed + i) for i in range(6)})
        for seed in range(2)
    ]
    results = set()
    for cores in (1, 4):
        for module in ("executor", "survey"):
            monkeypatch.setattr(f"engine.execution.{module}.count_cores", lambda n=cores: n)
        results.add(extract(*models, energy=0.1).path.read_bytes())
    assert len(results) == 1


def test_streaming_from_the_hub_gives_the_same_bytes(hub, cli, save, tmp_path):
    tuned, base = (save({"a.weight": noise(700, 300, seed=s), "b": noise(9)}) for s in range(2))
    hub.publish("me/both", tuned, base)
    remote = [f"hf://me/both/{path.name}" for path in (tuned, base)]
    results = [tmp_path / place / "lora.safetensors" for place in ("local", "remote")]
    for (first, second), result in zip([(tuned, base), remote], results, strict=True):
        cli("extract", first, "--base", second, "-o", result, "--energy", 0.1, "--stream")
    assert results[0].read_bytes() == results[1].read_bytes()
    assert hub.downloads == []


def test_refusals(extract):
    base = {"a.weight": noise(6, 5), "b.weight": noise(6, 5)}
    grown = {"a.weight": noise(6, 5, seed=1), "b.weight": noise(7, 5)}
    with pytest.raises(StudioError, match="does not differ"):
        extract(base, base)
    with pytest.raises(StudioError, match="is a LoRA"):
        extract(lora({"a": pair()}), base)
    with pytest.raises(StudioError, match=r"b\.weight is 7x5, and the base's 6x5"):
        extract(grown, base)
    with pytest.raises(StudioError, match=r"b\.weight holds NaN"):
        extract(base | {"b.weight": torch.full((6, 5), torch.nan)}, base)
    with pytest.raises(ValueError, match="not both"):
        extract(grown, base, rank=2, energy=0.5)
    assert list(extract(grown, base, force=True).report.left_out) == ["b.weight"]
    assert extract(grown, base, discard=["^b"]).warnings == ""


def test_the_command_needs_no_torch_and_keeps_none_of_the_models_metadata(save, tmp_path):
    metadata = {"modelspec.architecture": "a-whole-model"}
    tuned, base = (save({"a.weight": noise(6, 5, seed=s)}, metadata=metadata) for s in range(2))
    output = tmp_path / "out.safetensors"
    arguments = ["extract", str(tuned), "--base", str(base), "-o", str(output), "--rank", "2"]
    script = f"""
import sys
from ui.cli.main import app
app({arguments}, standalone_mode=False)
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert load_file(output)["a.lora_A.weight"].shape == (2, 5)
    assert metadata_of(output).keys() == {"format", "cwb.merge"}
    record = json.loads(metadata_of(output)["cwb.merge"])
    assert (record["operation"], record["options"]["base"]) == ("extract", base.name)
