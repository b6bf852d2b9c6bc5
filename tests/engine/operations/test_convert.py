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
