"""One model in, one out."""

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from tests.support import metadata_of, noise

WEIGHT, VAE = "model.diffusion_model.input_blocks.0.0.weight", "first_stage_model.encoder.w.weight"
EXACT = {
    "alphas_cumprod": noise(9),
    "cond_stage_model.transformer.text_model.embeddings.position_ids": torch.arange(77.0),
    "steps": torch.tensor(3),
    "v_pred": torch.zeros(0),
}
TRAINING = {"model_ema.decay": torch.tensor(0.9), "first_stage_model.loss.logvar": noise(1)}
MODEL = {WEIGHT: noise(8, 4, 3, 3), VAE: noise(4, 4), "scale": torch.tensor(0.1)}


@pytest.fixture
def convert(cli, save, tmp_path):
    def run(*options, metadata=None):
        source = save(MODEL | EXACT | TRAINING, metadata=metadata)
        done = cli("convert", source, "-o", tmp_path / "out.safetensors", *options)
        assert done.exit_code == 0, done.output
        return load_file(tmp_path / "out.safetensors")

    return run


def test_a_checkpoint_is_pruned_and_cast_and_keeps_its_metadata(convert, tmp_path):
    kept = {"ss_steps": "7", "modelspec.title": "Mine", "workflow": "{}"}
    stale = {"modelspec.hash_sha256": "0x1"}
    result = convert("--prune", "--save-dtype", "fp16", metadata=kept | stale)
    expected = {name: tensor.half() for name, tensor in MODEL.items()} | EXACT
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    metadata = metadata_of(tmp_path / "out.safetensors")
    assert kept.items() <= metadata.items()
    assert not stale.keys() & metadata.keys()


def test_patterns_spare_and_discard(convert):
    result = convert("--save-dtype", "bf16", "--exclude", "^first_stage", "--discard", "^scale")
    assert result.keys() == (MODEL | EXACT | TRAINING).keys() - {"scale"}
    assert torch.equal(result[VAE], MODEL[VAE])
    assert torch.equal(result[WEIGHT], MODEL[WEIGHT].bfloat16())


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("--rank", 4), "--rank is for LoRAs"), (("--discard", "."), "no tensor would be left")],
)
def test_refusals(convert, options, cause):
    with pytest.raises(StudioError, match=cause):
        convert(*options)
