"""Weights by block and by pattern, against float64 and block lists that are spelled out here."""

import re

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.operations.block_lists import BlockOptions, read_blocks
from engine.operations.merge.report import Report
from tests import comfyui
from tests.loras import changes, lora, pair
from tests.support import assert_near, noise


def numbered(start, numbers):
    return [f"{start}{n:02}" for n in numbers]


SD15 = ["BASE", *numbered("IN", range(12)), "M00", *numbered("OUT", range(12))]
SDXL = ["BASE", *numbered("IN", range(9)), "M00", *numbered("OUT", range(9))]
SD15_LORA = ["BASE", *numbered("IN", [1, 2, 4, 5, 7, 8]), "M00", *numbered("OUT", range(3, 12))]
SDXL_LORA = ["BASE", *numbered("IN", [4, 5, 7, 8]), "M00", *numbered("OUT", range(6))]
FLUX = ["CLIP", "T5", "IN", *numbered("D", range(19)), *numbered("S", range(38)), "OUT"]
WAN = ["BASE", "IN", *numbered("B", range(40)), "OUT"]
STACKS = {"input_blocks": "IN", "output_blocks": "OUT", "double_blocks": "D", "single_blocks": "S"}


def block_in(order, key):
    """The block of one of ComfyUI's keys."""
    if not key.startswith("diffusion_model."):
        return "BASE" if order is not FLUX else "T5" if "t5" in key else "CLIP"
    _, first, second, *_ = *key.split("."), ""
    if first in STACKS or first == "blocks":
        return f"{STACKS.get(first, 'B')}{int(second):02}"
    if "M00" in order:
        last = "OUT11" if "OUT11" in order else "OUT08"
        return {"middle_block": "M00", "out": last}.get(first, "IN00")
    return "OUT" if first in {"final_layer", "head"} else "IN"


def ramp(order):
    return {name: (i + 1) / 64 for i, name in enumerate(order)}


def listed(numbers):
    return ",".join(map(str, numbers.values()))


def some_namings(model):
    """Each naming, with every seventh of its layers."""
    namings = comfyui.namings(model, tiny=True).values()
    return [dict(list(layers.items())[i % 7 :: 7]) for i, layers in enumerate(namings)]


def tensors_of(arrays):
    return {name: torch.as_tensor(array) for name, array in arrays.items()}


def checkpoint(model, value):
    """Tiny, with a VAE and a text encoder, and every number at `value`."""
    shapes = {
        f"model.{key}": shape
        for key, (shape, _) in comfyui.weights(model, tiny=True).items()
        if key.startswith("diffusion_model.")
    }
    shapes["first_stage_model.decoder.conv_in.weight"] = (2, 2)
    shapes["cond_stage_model.transformer.text_model.final_layer_norm.weight"] = (2,)
    return {name: torch.full(shape, value) for name, shape in shapes.items()}


def stack(seed, depth=3):
    names = ["embed.weight", *(f"layers.{n}.{x}.weight" for n in range(depth) for x in "qv")]
    return {name: noise(6, 8, seed=100 * seed + i) for i, name in enumerate(names)}


def stack_lora(seed):
    return lora({f"layers.{n}.q": pair(6, 8, seed=10 * seed + n) for n in range(3)})


@pytest.mark.parametrize(
    ("model", "order"), [("sd15", SD15), ("sd15", SD15[1:]), ("sdxl", SDXL), ("flux", FLUX)]
)
def test_a_list_is_bs_share_in_each_block(merge, model, order):
    shares = ramp(order)
    inputs = checkpoint(model, 1.0), checkpoint(model, 2.0)
    merged = merge(*inputs, method="linear", weight=[1, 9], blocks=listed(shares))
    reached = {name: rule.rule for rule in merged.report.rules for name in rule.layers}
    for name, tensor in merged.tensors.items():
        block = block_in(order, name.removeprefix("model."))
        if order is FLUX and name.startswith("first_stage"):
            block = None
        assert_near(tensor, torch.full(tensor.shape, 1 + shares.get(block, 0.9)))
        assert reached.get(name) == (block if block in shares else None)


@pytest.mark.parametrize(
    ("model", "order"),
    [("sd15", SD15_LORA), ("sdxl", SDXL_LORA), ("flux", FLUX), ("wan", WAN)],
)
def test_a_list_scales_a_lora_in_every_naming(plan, merge, model, order):
    factors, namings = ramp(order), some_namings(model)
    for naming in namings:
        layers = naming | comfyui.encoder_layers(model, 0)
        planned = plan(*[tensors_of(comfyui.random_lora(layers, 0))] * 2, blocks=listed(factors))
        found = {name: rule.rule for rule in planned.report().rules for name in rule.layers}
        for key, (_, roots) in comfyui.weights(model, tiny=True).items():
            block = block_in(order, key)
            for root in roots.keys() & layers.keys():
                assert found.get(root) == (block if block in order else None), root
    inputs = [comfyui.random_lora(namings[end], seed) for seed, end in enumerate((0, -1))]
    merged = merge(*map(tensors_of, inputs), strength=[1, -2], blocks=listed(factors))
    result = comfyui.apply(model, {name: t.numpy() for name, t in merged.tensors.items()})
    first, second = (comfyui.apply(model, tensors) for tensors in inputs)
    for key in first.keys() | second.keys():
        expected = first.get(key, 0) - 2 * second.get(key, 0)
        assert_near(result[key], factors.get(block_in(order, key), 1) * expected)
    assert ("has no number for" in merged.warnings) == (order in (SD15_LORA, SDXL_LORA))


def test_a_model_in_diffusers_names_has_the_same_blocks(merge):
    shares, keys, first = ramp(SDXL), {}, {}
    for key, (shape, roots) in comfyui.weights("sdxl", tiny=True).items():
        names = [root for root in roots if root.startswith("unet.") and "processor" not in root]
        if names:
            name = min(names).removeprefix("unet.") + ".weight"
            keys[name], first[name] = key, torch.ones(shape)
    second = {name: 2 * tensor for name, tensor in first.items()}
    merged = merge(first, second, method="linear", blocks=listed(shares))
    assert all(rule.layers for rule in merged.report.rules[1:])
    for name, tensor in merged.tensors.items():
        assert_near(tensor, first[name] * (1 + shares[block_in(SDXL, keys[name])]))


def test_an_inpainting_model_keeps_its_channels_at_weight_0(merge):
    first = stack(1) | {"conv_in.weight": noise(3, 9, 3, 3)}
    second = stack(2) | {"conv_in.weight": noise(3, 4, 3, 3, seed=1)}
    merged = merge(first, second, method="linear", weight_for=["conv_in=1"])
    expected = torch.cat([second["conv_in.weight"], first["conv_in.weight"][:, 4:]], dim=1)
    assert torch.equal(merged["conv_in.weight"], expected)


def test_baking_with_a_list_for_each_lora(bake):
    namings = some_namings("sdxl")
    loras = [comfyui.random_lora(namings[end], seed) for seed, end in enumerate((0, -1))]
    lists, model = [ramp(SDXL), ramp(SDXL[::-1])], checkpoint("sdxl", 0.0)
    blocks = [[factors[name] for name in SDXL] for factors in lists] + ["M00=0"]
    baked = bake(model, *map(tensors_of, loras), strength=[2, 1], blocks=blocks)
    first, second = (comfyui.apply("sdxl", tensors) for tensors in loras)
    result = baked.tensors
    for key in first.keys() | second.keys():
        block = block_in(SDXL, key)
        expected = 2 * lists[0][block] * first.get(key, 0) + lists[1][block] * second.get(key, 0)
        assert_near(result[f"model.{key}"].flatten(1), expected * (block != "M00"))
    assert [rule.rule for rule in baked.report.rules] == SDXL


@pytest.mark.parametrize(
    "method", ["cwb", "linear", "slerp", "add-difference", "ties", "dare", "dare-ties"]
)
def test_each_layer_is_what_its_weights_give_a_whole_merge(merge, method):
    inputs, options = [stack(1), stack(2)], {"method": method}
    if method not in {"linear", "slerp"}:
        options["base"] = merge(stack(0), stack(0), method="linear").path
    rules = {"blocks": "0 0.25 1", "weight_for": ["1.v=9,9", r"1\.v=3,1"]}
    merged = merge(*inputs, weight=[1, 2], **rules, **options)
    stays = method == "add-difference"
    wanted = {
        "embed": (1, 2),
        "layers.0": (1, 0),
        "layers.1.q": (1 if stays else 0.75, 0.25),
        "layers.1.v": (3, 1),
        "layers.2": (1 if stays else 0, 1),
    }
    for start, weights in wanted.items():
        whole = merge(*inputs, weight=weights, **options)
        for name in (name for name in inputs[0] if name.startswith(start)):
            assert torch.equal(merged[name], whole[name])
    assert [len(rule.layers) for rule in merged.report.rules] == [2, 1, 2, 0, 1]


def test_an_input_of_weight_0_still_gives_the_blocks_that_name_it(merge):
    first, second = stack(1), stack(2)
    merged = merge(first, second, weight=[1, 0], blocks="b01=1")
    for name, tensor in merged.tensors.items():
        assert torch.equal(tensor, (second if ".1." in name else first)[name])


def test_weights_of_0_beside_a_base_give_the_base(merge, save):
    base, tuned = stack(0), stack(1)
    merged = merge(tuned, method="ties", density=1, base=save(base), blocks="0,1,0")
    for name, tensor in merged.tensors.items():
        assert_near(tensor, (base if re.search("[02]", name) else tuned)[name], 1e-6)


def test_three_models(merge):
    inputs = [stack(seed) for seed in range(3)]
    merged = merge(*inputs, method="linear", blocks="B00-B01=1,0,3")
    expected = (inputs[0]["layers.1.q.weight"] + 3 * inputs[2]["layers.1.q.weight"].double()) / 4
    assert_near(merged["layers.1.q.weight"], expected)
    assert merged.reason("layers.1.q.weight") == "blended: with B at weight 0"
    with pytest.raises(StudioError, match="B00 one weight for each of the 3 inputs, not 1"):
        merge(*inputs, blocks="0,1,0")


@pytest.mark.parametrize("method", ["spectral", "delta", "components"])
def test_rules_for_loras(merge, method):
    inputs = stack_lora(1), stack_lora(2)
    rules = {"weight_for": ["0.q=3,1", "1.q=0,1"], "blocks": "0.5,-2,0"}
    found = changes(merge(*inputs, method=method, **rules).tensors)
    whole = changes(merge(*inputs, method=method, weight=[3, 1]).tensors)
    first, second = (next(root for root in whole if f".{n}." in root) for n in (0, 1))
    assert found.keys() == {first, second}
    assert_near(found[first], 0.5 * whole[first])
    assert_near(found[second], -2 * changes(inputs[1])["layers.1.q"])


@pytest.mark.parametrize(
    "text",
    [
        "1,0.5,0",
        " 1, .5, 0,\n",
        "1 0.5 0",
        "[\n  1,\n  0.5,\n  0\n]",
        "1\r\n0.5\r\n0",
        "GRAD_V:1,0.5,0",
        "GRAD_V\t1,0.5,0",
        "lbw=1,0.5,0",
        '"1\uff0c0.5\uff0c0"',
        [1, 0.5, 0],
    ],
)
def test_lists_as_people_paste_them(text):
    assert read_blocks(BlockOptions(blocks=text).blocks).lists == [[1, 0.5, 0]]


@pytest.mark.parametrize("text", ["1,,0", "R,1,0", "R 1 0", "GRAD_V", "1,nan", "M00=", "=1", "[]"])
def test_what_is_no_list(text):
    with pytest.raises(ValidationError, match="neither a list of numbers nor NAME=W"):
        BlockOptions(blocks=text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": [0.5] * 26}, r"SDXL takes no list of 26.* 20 \(BASE IN00-IN08.* or 19 \("),
        ({"blocks": [0.5] * 12}, "no list of 12"),
        ({"blocks": [[1] * 20, [1] * 19]}, "differ in length"),
        ({"blocks": "IN09=1"}, "no block IN09.* BASE IN00-IN08 M00 OUT00-OUT08"),
        ({"blocks": "M00=1.5"}, "M00 a share from 0 to 1"),
        ({"weight_for": ["attn=0,0"]}, "a weight above 0"),
        ({"weight_for": ["attn=1,2,3"]}, "each of the 2 inputs, not 3"),
    ],
)
def test_refusals(plan, options, message):
    with pytest.raises(StudioError, match=message):
        plan(*[checkpoint("sdxl", 1.0)] * 2, **options)


def test_refusals_by_kind(plan):
    loras = stack_lora(1), stack_lora(2)
    with pytest.raises(StudioError, match="--weight-for is not for --method stack"):
        plan(*loras, strength=[1, 1], weight_for=["q=1,2"])
    with pytest.raises(StudioError, match="scales its result"):
        plan(*loras, method="components", blocks="B00=1,2")
    dora = loras[0] | {"layers.0.q.dora_scale": noise(6, 1)}
    with pytest.raises(StudioError, match="can only be copied"):
        plan(dora, loras[1], method="components", blocks="B00=0")
    with pytest.raises(StudioError, match="no family whose blocks are known"):
        plan(*[{"w": noise(2, 2)}] * 2, blocks="1,0")
    with pytest.raises(StudioError, match="Embeddings have no layers"):
        plan(*[{"emb_params": noise(2, 768)}] * 2, blocks="1,0")


def test_the_plan_shows_the_rules_and_the_record_repeats_them(cli, save, tmp_path):
    inputs = save(stack(1)), save(stack(2))
    rules = ["--method", "linear", "--blocks", "0,0.3,1", "--weight-for", "embed=1,3"]
    first, again, report = (tmp_path / n for n in ("1.safetensors", "2.safetensors", "r.json"))
    shown = cli("merge", *inputs, "-o", first, *rules, "--dry-run", "--report", report).stdout
    assert re.search(r"B01 .*A 0\.7, B 0\.3 .*2 .*layers\.1\.q", shown)
    assert Report.model_validate_json(report.read_text()).rules[-1].layers == ["embed.weight"]
    cli("merge", *inputs, "-o", first, *rules)
    cli("merge", *inputs, "-o", again, "--config", first)
    assert first.read_bytes() == again.read_bytes()


def test_ratios_hold_where_no_rule_does(cli, save, tmp_path):
    first, second = stack(1), stack(2)
    options = ["--method", "linear", "--ratio", "0.5", "--ratio", "1", "--blocks", "0,0,0.25"]
    cli("merge", save(first), save(second), "-o", tmp_path / "mix", *options)
    for ratio in (0.5, 1):
        for name, tensor in load_file(tmp_path / f"mix/mix-{ratio}.safetensors").items():
            share = ratio if "embed" in name else 0.25 * (".2." in name)
            assert_near(tensor, (1 - share) * first[name].double() + share * second[name].double())


def test_converting_a_lora_by_block(cli, save, tmp_path):
    out, tensors = tmp_path / "out.safetensors", stack_lora(1)
    cli("convert", save(tensors), "-o", out, "--strength", "2", "--blocks", "0,-0.25,0")
    [found] = changes(load_file(out)).values()
    assert_near(found, -0.5 * changes(tensors)["layers.1.q"])
    with pytest.raises(StudioError, match="--blocks"):
        cli("convert", save(stack(1)), "-o", tmp_path / "model", "--blocks", "0,1,0")
