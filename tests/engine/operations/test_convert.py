"""One LoRA in, one out."""

import json

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from tests.loras import change, changes, lora, pair
from tests.support import assert_near, metadata_of, noise

ROOT = "transformer.single_transformer_blocks.0.proj_out"


@pytest.fixture
def convert(cli, save, tmp_path):
    def run(tensors, *options):
        output, report = tmp_path / "out.safetensors", tmp_path / "report.json"
        done = cli("convert", save(tensors), "-o", output, "--report", report, *options)
        assert done.exit_code == 0, done.output
        return output, json.loads(report.read_text())

    return run


def test_a_flux_lora_is_cut_to_its_best_approximation(convert):
    factors = pair(16, 80, rank=8)
    output, report = convert(lora({ROOT: factors}), "--rank", 4)
    u, s, vh = torch.linalg.svd(change(*factors))
    [found] = changes(load_file(output)).values()
    assert_near(found, u[:, :4] * s[:4] @ vh[:4])
    assert report["lora"]["largest_rank"] == 4
    assert report["lora"]["cut"]["kept"] == pytest.approx(
        float(s[:4].square().sum() / s.square().sum()), abs=1e-4
    )


def test_names_strength_and_dtype_change(convert):
    factors = pair(16, 80)
    options = "--names", "comfy", "--strength", -0.5, "--save-dtype", "fp16"
    output, _ = convert(lora({ROOT: factors}), *options)
    tensors = load_file(output)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float16}
    found = changes(tensors)["diffusion_model.single_blocks.0.linear2"]
    assert_near(found, -0.5 * change(*factors), 1e-3)
    record = json.loads(metadata_of(output)["cwb.merge"])
    assert (record["operation"], record["options"]["strength"]) == ("convert", -0.5)


def test_an_embedding_is_refused(convert):
    with pytest.raises(StudioError, match="is an embedding"):
        convert({"emb_params": noise(2, 768)})


def test_energy_gives_each_layer_the_lowest_rank_that_keeps_it(convert):
    sizes = {"steep": [9, 1, 1, 1], "even": [3, 3, 3, 1], "kept": [9, 1, 1, 1]}
    down, up = (torch.linalg.qr(noise(n, 4))[0] for n in (10, 12))
    layers = {name: (down.T, up * torch.tensor(values)) for name, values in sizes.items()}
    output, report = convert(lora(layers), "--energy", 0.9, "--exclude", "kept")
    tensors = load_file(output)
    for name, rank in {"steep": 1, "even": 3, "kept": 4}.items():
        assert len(tensors[f"{name}.lora_A.weight"]) == rank
        assert_near(changes(tensors)[name], change(down.T[:rank], layers[name][1][:, :rank]))
    assert report["lora"]["cut"]["kept"] == pytest.approx((81 + 27) / (84 + 28), abs=1e-4)
    assert report["warnings"] == []


def test_a_resized_lora_keeps_its_training_metadata_with_the_new_rank(cli, save, tmp_path):
    trained = {"ss_network_dim": "8", "ss_network_alpha": "4", "ss_learning_rate": "1e-4"}
    source = save(lora({ROOT: pair(16, 80, rank=8)}), metadata=trained | {"sshs_model_hash": "a"})
    cli("convert", source, "-o", tmp_path / "small", "--rank", 2)
    metadata = metadata_of(tmp_path / "small.safetensors")
    found = {key: value for key, value in metadata.items() if key.startswith("ss")}
    assert found == trained | {"ss_network_dim": "2", "ss_network_alpha": "2"}
