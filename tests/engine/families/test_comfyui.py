"""Stacking and baking in every naming that ComfyUI loads, judged by ComfyUI's own tables."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine.families.kinds import identify
from engine.families.layout import locate_tensors, variants_of
from engine.families.roots import find_layer, parse_root
from engine.files.header import Header, StoredTensor
from engine.files.model import Model, WeightSet
from engine.files.source import Stamp
from engine.lora.adapter import read_adapter
from engine.lora.identity import find_family
from tests import comfyui

MODELS = pytest.mark.parametrize("model", comfyui.FAMILIES)


def header_only(shapes):
    path = Path("absent.safetensors")
    tensors = [StoredTensor(name, "F32", shape, path, 0) for name, shape in shapes.items()]
    return Model(path, [WeightSet("", "", [Header(path, Stamp(0, 0), {}, tensors)])], None)


def checkpoint_name(key):
    return f"model.{key}" if key.startswith("diffusion_model.") else f"text_encoders.{key}"


def checkpoint(model, *, tiny):
    found = comfyui.weights(model, tiny=tiny)
    return {checkpoint_name(key): shape for key, (shape, _) in found.items()}


def write_loras(model, folder):
    """One for each naming, with the text encoders' layers too: its path, and its changes."""
    loras = []
    for i, layers in enumerate(comfyui.namings(model, tiny=True).values()):
        tensors = comfyui.random_lora(layers | comfyui.encoder_layers(model, i), seed=i)
        save_file(tensors, path := folder / f"{i}.safetensors")
        loras.append((path, comfyui.apply(model, tensors)))
    return loras


def assert_sum(found, loras):
    expected = {}
    for _, changes in loras:
        for key, change in changes.items():
            expected[key] = expected.get(key, 0) + change
    assert found.keys() == expected.keys()
    assert [key for key in found if np.abs(found[key] - expected[key]).max() > 1e-4] == []


@MODELS
def test_every_root_names_the_rows_that_comfyui_gives_it(model):
    """So any two namings agree on every layer, at the true sizes."""
    stored = header_only(checkpoint(model, tiny=False))
    identity = identify(stored)
    assert identity.family == ("Chroma" if model == "chroma" else comfyui.FAMILIES[model])
    owners = {
        (key.component, key.layer): place.tensor
        for key, place in locate_tensors(stored, identity, identity.table).items()
        if not key.bias
    }
    for key, (shape, roots) in comfyui.weights(model, tiny=False).items():
        if len(shape) < 2 and not key.startswith("diffusion_model."):
            continue
        for root, (rows, swapped) in roots.items():
            found = find_layer(parse_root(root), identity.table, (shape[0], shape[-1]))
            assert owners[found.component, found.layer.native] == checkpoint_name(key), root
            assert found.table or found.component != "model", root
            runs = found.layer.part_rows(shape[0]) if found.part is not None else [(0, shape[0])]
            first, last = (
                runs[found.part or 0],
                runs[2 if "linear1_qkv" in root else found.part or 0],
            )
            assert range(first[0], last[1]) == range(shape[0])[rows], root
            assert swapped == (found.layer.swapped and found.part is not None), root


@pytest.mark.parametrize(
    ("model", "variants"),
    [("klein4b", ["klein 4B"]), ("sd35", ["3.5", "large"]), ("wan", ["14B"]), ("flux", [])],
)
def test_a_models_size_and_variant_are_told(model, variants):
    stored = header_only(checkpoint(model, tiny=False))
    assert variants_of(stored, identify(stored)) == variants


@MODELS
@pytest.mark.parametrize("wanted", ["", "att"])
def test_a_lora_of_the_blocks_or_their_attention_shows_its_family(model, wanted):
    for name, layers in comfyui.namings(model, tiny=False).items():
        shapes = {}
        for root, (outputs, inputs) in layers.items():
            in_block = ("blocks" in root or "layers" in root) and "distilled" not in root
            if in_block and wanted in root:
                shapes[f"{root}.lora_A.weight"] = 1, inputs
                shapes[f"{root}.lora_B.weight"] = outputs, 1
        if shapes:
            family = find_family([read_adapter(header_only(shapes))])
            assert family.name == comfyui.FAMILIES[model], name


@MODELS
def test_loras_in_different_namings_stack_to_their_sum(merge, tmp_path, model):
    """Each naming is first once, and all of the others follow it."""
    loras = write_loras(model, tmp_path)
    for first in range(len(loras)):
        chosen = (loras[first:] + loras[:first])[: 8 if first == 0 else 2]
        names = ("auto", "kohya", "comfy")[first % 3]
        merged = merge(*(path for path, _ in chosen), method="stack", names=names)
        assert "ComfyUI" in merged.report.lora.loads_in
        assert_sum(comfyui.apply(model, load_file(merged.path)), chosen)


@MODELS
def test_loras_in_every_naming_bake_to_their_sum(bake, tmp_path, model):
    zeros = {name: np.zeros(shape, "f") for name, shape in checkpoint(model, tiny=True).items()}
    save_file(zeros, base := tmp_path / "base.safetensors")
    loras = write_loras(model, tmp_path)
    for chosen in filter(None, (loras[:7], loras[7:])):
        baked = bake(base, *(path for path, _ in chosen))
        found = {
            name.partition(".")[2]: tensor.reshape(len(tensor), -1)
            for name, tensor in load_file(baked.path).items()
            if tensor.any()
        }
        assert not baked.warnings
        assert_sum(found, chosen)


@pytest.mark.parametrize(
    ("model", "musubi", "native", "parts"),
    [
        ("hunyuan", "double_blocks_0_img_mlp_fc1", "double_blocks.0.img_mlp.0", [""]),
        ("hunyuan", "single_blocks_0_modulation_linear", "single_blocks.0.modulation.lin", [""]),
        ("hunyuan15", "double_blocks_0_txt_attn_", "double_blocks.0.txt_attn.qkv", "qkv"),
        ("zimage", "layers_0_attention_to_", "layers.0.attention.qkv", "qkv"),
    ],
)
def test_musubis_names_become_names_that_comfyui_loads(
    merge, tmp_path, model, musubi, native, parts
):
    key = f"diffusion_model.{native}.weight"
    (outputs, inputs), _ = comfyui.weights(model, tiny=True)[key]
    roots = [f"lora_unet_{musubi}{part}" for part in parts]
    tensors = comfyui.random_lora(dict.fromkeys(roots, (outputs // len(roots), inputs)), seed=0)
    save_file(tensors, path := tmp_path / "musubi.safetensors")
    changes = [tensors[f"{x}.lora_up.weight"] @ tensors[f"{x}.lora_down.weight"] for x in roots]
    for names in ("comfy", "kohya"):
        merged = merge(path, path, method="stack", names=names)  # each has alpha 0.5
        found = comfyui.apply(model, load_file(merged.path))
        assert_sum(found, [(path, {key: np.concatenate(changes)})])
