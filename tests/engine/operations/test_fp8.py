"""Results in FP8, as ComfyUI saves them."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.numerics.fp8 import narrow_fp8
from tests import comfyui
from tests.loras import change, lora, pair
from tests.support import noise, relatives

E4M3 = torch.float8_e4m3fn
LAYER = "blocks.0.attn.q"
WEIGHT = f"{LAYER}.weight"


def quantised(weight):
    """ComfyUI's rule, with torch's rounding."""
    scale = weight.float().abs().max() / 448
    return (weight.float() / scale).clamp(-448, 448).to(E4M3).view(torch.uint8), scale


def values(result):
    return result[WEIGHT].float() * result[f"{WEIGHT}_scale"]


def test_every_bf16_value_is_rounded_as_torch_does():
    bits, codes = np.arange(1 << 16, dtype=np.uint16), np.empty(1 << 16, np.uint8)
    given = torch.from_numpy(bits).view(torch.bfloat16).float()
    for scale in (1, 0.0123):
        narrow_fp8(bits, np.float32(scale), codes)
        expected = (given / torch.tensor(scale)).clamp(-448, 448).to(E4M3).view(torch.uint8)
        finite = given.isfinite().numpy()
        assert np.array_equal(codes[finite], expected.numpy()[finite])
        assert set(codes[~finite] & 0x7F) == {0x7F}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_merge_is_quantised_whatever_the_tiles(merge, dtype):
    models = [
        {WEIGHT: weight, f"{LAYER}.bias": weight[0], "head.weight": weight}
        for weight in relatives(2, 40, 70, dtype=dtype)
    ]
    plain = merge(*models, method="linear")
    codes, scale = quantised(plain[WEIGHT])
    for tile_bytes in (None, 100, 2000):
        result = merge(*models, method="linear", save_dtype="fp8", tile_bytes=tile_bytes)
        assert torch.equal(result[WEIGHT].view(torch.uint8), codes)
        assert torch.equal(result[f"{WEIGHT}_scale"], scale)
    assert json.loads(result[f"{LAYER}.comfy_quant"].numpy().tobytes()) == {
        "format": "float8_e4m3fn",
        "full_precision_matrix_mult": True,
    }
    assert all(torch.equal(result[name], plain[name]) for name in models[0] if name != WEIGHT)
    assert {t.name: t.dtype for t in result.report.tensors}[WEIGHT] == "F8_E4M3"


def test_zeros_and_nan_do_not_spoil_the_scale(cli, save, tmp_path):
    weight, output = noise(4, 8), tmp_path / "out.safetensors"
    weight[0, :2] = torch.tensor([torch.nan, torch.inf])
    model = save({WEIGHT: weight, "blocks.1.mlp.weight": torch.zeros(4, 8)})
    cli("convert", model, "-o", output, "--save-dtype", "fp8")
    result = load_file(output)
    assert values(result)[0, :2].isnan().all()
    torch.testing.assert_close(values(result)[1:], weight[1:], rtol=1 / 16, atol=1e-4)
    assert result["blocks.1.mlp.weight_scale"] == 1
    assert not result["blocks.1.mlp.weight"].float().any()


def test_a_weak_lora_survives_fp8_in_and_out(bake):
    codes, scale = quantised(noise(300, 400))
    other = "blocks.1.attn.q.weight"
    model = {name: codes.view(E4M3) for name in (WEIGHT, other)}
    model |= {f"{name}_scale": scale for name in (WEIGHT, other)}
    down, up = pair(300, 400)
    up = up * 0.004 / change(down, up).std().float()
    wanted, adapter = change(down, up), lora({LAYER: (down, up)})

    def kept(**options):
        result = bake(model, adapter, dequantize=True, save_dtype="fp8", **options)
        assert torch.equal(result[other].view(torch.uint8), codes)
        assert result[f"{other}_scale"] == scale
        return float(((values(result) - values(model)) * wanted).sum() / wanted.square().sum())

    assert kept() == pytest.approx(1, abs=0.05)
    assert kept(rounding="nearest") < 0.5


SPARED = {
    "anima": r"^blocks\.(0|1\.adaln)|llm_adapter",
    "hidream": r"ff_i\.gate",
    "krea2": "txtfusion",
    "ltx2": r"^transformer_blocks\.(0|1|47)\.|to_gate_logits|connector",
    "lumina2": "adaLN|refiner",
    "qwen": r"^transformer_blocks\.0\.img_mod",
    "sd15": "emb_layers",
    "sdxl": "emb_layers",
    "zimage": "adaLN|refiner",
}


@pytest.mark.parametrize("family", comfyui.FAMILIES)
def test_each_family_keeps_its_delicate_layers(cli, save, tmp_path, family):
    shapes = {name: shape for name, (shape, _) in comfyui.weights(family, tiny=True).items()}
    model = {f"model.{n}": torch.ones(s) for n, s in shapes.items() if "diffusion_model." in n}
    if family == "ltx2":  # whose first two blocks and last are all spared
        model |= {n.replace("blocks.1.", "blocks.2."): t for n, t in model.items()}
    cli("convert", save(model), "-o", tmp_path / "out.safetensors", "--save-dtype", "fp8")
    result = load_file(tmp_path / "out.safetensors")
    for name, tensor in model.items():
        layer = name.removeprefix("model.diffusion_model.")
        in_block = re.match(r"(\w*blocks?|layers)\.\d", layer) and layer.endswith(".weight")
        wanted = in_block and tensor.dim() == 2 and not re.search(SPARED.get(family, "^$"), layer)
        assert result[name].dtype == (E4M3 if wanted else torch.float32), name


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lora({"x": pair()}), "only whole models"),
        ({"head.weight": noise(4, 4)}, "no attention or MLP weights"),
        ({"text_model.encoder.layers.0.mlp.fc1.weight": noise(4, 4)}, "is CLIP"),
        ({"single_transformer_blocks.0.proj_out.weight": noise(4, 20)}, "under its own names"),
    ],
)
def test_what_comfyui_would_misread_is_refused(plan, model, cause):
    with pytest.raises(StudioError, match=cause):
        plan(model, model, save_dtype="fp8")


def test_a_folder_is_refused(plan, save, tmp_path):
    folder = save({WEIGHT: noise(4, 4)}, "a/model.safetensors").parent
    with pytest.raises(StudioError, match="would ignore its scales"):
        plan(folder, folder, save_dtype="fp8", output=f"{tmp_path}/out/")


def test_several_ratios_are_saved_and_read_back(cli, merge, save, tmp_path):
    paths = [save({WEIGHT: weight}) for weight in relatives(2, 40, 70, dtype=torch.bfloat16)]
    options = "--method", "linear", "--ratio", "0.25,0.5", "--save-dtype", "fp8"
    cli("merge", *paths, "-o", tmp_path / "mix", *options)
    saved = tmp_path / "mix/mix-0.25.safetensors"
    codes, scale = quantised(merge(*paths, method="linear", weight=[3, 1])[WEIGHT])
    cli("convert", saved, "-o", tmp_path / "back", "--dequantize", "--save-dtype", "fp32")
    assert torch.equal(
        load_file(tmp_path / "back.safetensors")[WEIGHT], codes.view(E4M3).float() * scale
    )
