"""FP8 inputs at their true values."""

import json

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from tests import reference
from tests.loras import change, changes, lora, pair
from tests.support import assert_near, metadata_of, noise, settings_with

E4M3 = torch.float8_e4m3fn
FORMATS = [E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
STORED, OTHER = noise(40, 30).to(E4M3), noise(40, 30, seed=1)


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_value_of_every_format(merge, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)
    merged = merge({"all": values, "w": OTHER}, {"w": OTHER}, dequantize=True)
    torch.testing.assert_close(merged["all"], values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {
            "x.scale_weight": torch.tensor(0.5),
            "x.scale_input": torch.ones(1),
            "scaled_fp8": torch.zeros(2).to(E4M3),
        },
        {
            "x.weight_scale": noise(40, 1).abs(),
            "x.input_scale": torch.ones(()),
            "x.comfy_quant": torch.zeros(9).byte(),
        },
    ],
)
def test_scales_are_applied_and_no_marker_is_left(merge, bake, save, processor, extra):
    scale = next(iter(extra.values()), 1)
    first = save({"x.weight": STORED, **extra}, metadata={"_quantization_metadata": "{}", "a": "b"})
    with pytest.raises(StudioError, match=r"is quantised.*add --dequantize"):
        merge(first, {"x.weight": OTHER})
    true = STORED.float() * scale
    merged = merge(first, {"x.weight": OTHER}, dequantize=True, processor=processor, tile_bytes=100)
    assert_near(merged["x.weight"], reference.blend_tensor([true, OTHER], settings_with()))
    baked = bake(first, lora({"x": pair(40, 30)}), dequantize=True, save_dtype="fp32")
    assert_near(baked["x.weight"], true + change(*pair(40, 30)))
    for result in (merged, baked):
        assert list(result.tensors) == ["x.weight"]
        assert metadata_of(result.path).keys() == {"a", "format", "cwb.merge"}


def test_copied_tensors_and_a_folders_configuration(merge, save, tmp_path):
    scale = noise(40).abs()
    model = {
        "x.weight": STORED,
        "x.weight_scale": scale,
        "y.weight": STORED,
        "y.bias": noise(4).half(),
    }
    save(model, "a/model.safetensors")
    (tmp_path / "a/config.json").write_text(
        '{"quantization_config": {"quant_method": "fp8"}, "n": 1}'
    )
    merge(
        tmp_path / "a",
        tmp_path / "a",
        dequantize=True,
        exclude=["x"],
        output=f"{tmp_path}/out/",
        tile_bytes=100,
    )
    found = load_file(tmp_path / "out/model.safetensors")
    assert torch.equal(found["x.weight"], (STORED.float() * scale[:, None]).half())
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"n": 1}


@pytest.mark.parametrize("method", ["components", "stack"])
def test_an_fp8_lora(merge, method):
    factors = [factor.to(E4M3) for factor in pair()]
    adapter = lora({"x": factors, "y": factors})
    merged = merge(adapter, adapter, dequantize=True, method=method, save_dtype="fp32")
    assert_near(changes(merged.tensors)["x"], change(*factors) * (2 if method == "stack" else 1))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"x.weight": STORED, "x.weight_scale_inv": noise(2, 2)}, "is F32 of shape 2x2"),
        ({"x.weight": OTHER.char(), "x.weight_scale": noise(1)}, "x.weight is I8"),
        ({"x.weight": OTHER.byte(), "x.comfy_quant": torch.zeros(9).byte()}, "x.weight is U8"),
        ({"x.weight": STORED, "x.weight_scale_2": noise(1)}, "belongs to another scheme"),
    ],
)
def test_other_schemes_are_refused(merge, tensors, cause):
    with pytest.raises(StudioError, match=f"cannot be dequantised.*{cause}"):
        merge(tensors, {"x.weight": OTHER}, dequantize=True)


@pytest.mark.parametrize(("role", "scale"), [("alpha", 2), ("scale", 4)])
def test_a_file_cast_whole_has_fp8_alphas(merge, bake, role, scale):
    factors, roots = [factor.to(E4M3) for factor in pair()], ["x", "y", "z"]
    numbers = {f"{root}.{role}": torch.tensor(4.0).to(E4M3) for root in roots}
    adapter = lora(dict.fromkeys(roots, factors)) | numbers
    merged = merge(adapter, adapter, dequantize=True, method="stack", save_dtype="fp32")
    assert_near(changes(merged.tensors)["x"], 2 * scale * change(*factors))
    model = {"x.weight": STORED} | {f"vocoder.{i}.alpha": STORED[i] for i in range(3)}
    baked = bake(model, lora({"x": pair(40, 30)}), dequantize=True)
    assert torch.equal(baked["vocoder.1.alpha"], STORED[1].bfloat16())
