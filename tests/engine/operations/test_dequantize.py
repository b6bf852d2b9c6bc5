"""FP8, int8 and GGUF inputs at their true values."""

import json

import gguf
import numpy as np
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


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"convrot": True, "convrot_groupsize": 16},
        {"params": {"convrot": True, "convrot_groupsize": 16}},
    ],
)
def test_int8_is_scaled_and_rotated_back(merge, save, options, in_header):
    weight, fields = noise(12, 48), {"format": "int8_tensorwise", **options}
    h4 = 1 - 2 * torch.eye(4).flip(0)
    rotation = torch.block_diag(*[torch.kron(h4, h4) / 4] * 3) if options else torch.eye(48)
    scale = (weight @ rotation).abs().amax(1, keepdim=True) / 127
    codes = (weight @ rotation / scale).round()
    tensors = {"x.weight": codes.char(), "x.weight_scale": scale}
    # The header overrides the tensor.
    tensors["x.comfy_quant"] = marker(format="other") if in_header else marker(**fields)
    header = {"_quantization_metadata": json.dumps({"layers": {"x": fields}})}
    path = save(tensors, metadata=header if in_header else None)
    options = {"method": "linear", "dequantize": True, "save_dtype": "fp32"}
    whole, tiled = (merge(path, path, tile_bytes=n, **options) for n in (None, 100))
    assert list(whole.tensors) == ["x.weight"]
    assert torch.equal(whole["x.weight"], tiled["x.weight"])
    assert_near(whole["x.weight"], codes * scale @ rotation)
    assert_near(whole["x.weight"], weight, 0.01)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format": "convrot_w4a4"}, "format convrot_w4a4"),
        ({"format": "int8_tensorwise", "convrot": True}, "groups of 256"),
        ({"format": []}, "markers are damaged"),
    ],
)
def test_other_integers_are_refused(plan, fields, cause):
    model = {
        "x.weight": OTHER.char(),
        "x.weight_scale": noise(40),
        "x.comfy_quant": marker(**fields),
    }
    with pytest.raises(StudioError, match=cause):
        plan(model, model, dequantize=True)


def write_gguf(path, packed):
    """The second tensor is a convolution, flattened as ComfyUI-GGUF does."""
    writer = gguf.GGUFWriter(path, "flux")
    writer.add_array("comfy.gguf.orig_shape.conv.weight", [32, 4, 2, 2])
    for name, (blocks, kind) in packed.items():
        writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_1", "Q4_K", "Q6_K", "IQ4_XS", "BF16"])
def test_gguf_is_read_as_its_package_reads_it(merge, cli, hub, tmp_path, kind):
    kind = gguf.GGMLQuantizationType[kind]
    row_bytes = gguf.quant_shape_to_byte_shape((256,), kind)[0]
    blocks = np.random.default_rng(0).integers(0, 60, (5, row_bytes), np.uint8)
    packed = {"x.weight": (blocks[:3], kind), "conv.weight": (blocks[3:], kind)}
    (tmp_path / "repo").mkdir()
    path = write_gguf(tmp_path / "repo/a.gguf", packed | {"x.bias": (noise(3).numpy(), None)})
    with pytest.raises(StudioError, match=r"is a GGUF file.*--dequantize"):
        merge(path, path)
    true = torch.from_numpy(gguf.dequantize(blocks, kind))
    expected = {"x.weight": true[:3], "conv.weight": true[3:].view(32, 4, 2, 2), "x.bias": noise(3)}
    merged = merge(path, path, method="linear", dequantize=True, save_dtype="fp32", tile_bytes=200)
    torch.testing.assert_close(merged.tensors, expected, rtol=0, atol=0)
    hub.publish("me/packed", path.parent)
    for stream in ([], ["--stream"])[::-1]:
        output = tmp_path / f"{len(stream)}.safetensors"
        cli("convert", "hf://me/packed/a.gguf", "-o", output, "--dequantize", *stream)
        assert torch.equal(load_file(output)["x.weight"], true[:3].bfloat16())


def test_cut_gguf_files_and_language_models_are_refused(plan, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"blk.0.attn_q.weight": (noise(8, 8).numpy(), None)})
    with pytest.raises(StudioError, match=r"llama\.cpp renames"):
        plan(path, path, dequantize=True)
    content = write_gguf(path, {"x.weight": (noise(8, 8).numpy(), None)}).read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(StudioError, match="damaged GGUF"):
            plan(path, path, dequantize=True)
