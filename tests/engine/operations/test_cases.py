"""Things that have gone wrong for people who merge with other tools."""

import tracemalloc
from dataclasses import replace

import pytest
import torch

from engine.errors import StudioError
from engine.execution.devices import cpu_processor
from engine.execution.executor import execute
from engine.operations.bake.plan import plan_bake
from engine.operations.bake.request import BakeRequest
from tests.loras import KOHYA, change, changes, lora, pair
from tests.support import assert_near, metadata_of, noise

UNET, W = "model.diffusion_model.", noise(8, 6)


def peak_bytes(planned):
    """While a plan runs on two threads. The kernels must be loaded."""
    tracemalloc.start()
    try:
        execute(planned, processor=replace(cpu_processor(), max_threads=2))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_diffusers_block_names_bake_into_a_native_sdxl(bake):
    name = f"{UNET}input_blocks.4.1.proj_in.weight"
    adapter = lora({"lora_unet_down_blocks_1_attentions_0_proj_in": pair()}, KOHYA)
    baked = bake({name: W, f"{UNET}label_emb.0.0.weight": W}, adapter)
    assert_near(baked[name], W + change(*pair()))


def test_a_bake_names_the_xlabs_format(bake):
    adapter = lora({"double_blocks.0.processor.qkv_lora1": pair()}, (".down.weight", ".up.weight"))
    with pytest.raises(StudioError, match="XLabs"):
        bake({"double_blocks.0.img_attn.qkv.weight": W}, adapter)


def test_a_bake_keeps_every_part_of_ltx_2(bake, save):
    layer = "transformer_blocks.0.audio_attn1.to_q"
    rest = {"vae.decoder.conv.weight": W, "audio_vae.x.weight": W, "vocoder.act.alpha": W[0]}
    model = save({f"{UNET}{layer}.weight": W} | rest, metadata={"config": '{"vocoder": {}}'})
    baked = bake(model, *(lora({f"diffusion_model.{layer}": pair(seed=n)}) for n in (1, 2)))
    expected = W + change(*pair(seed=1)) + change(*pair(seed=2))
    torch.testing.assert_close(baked.tensors, {f"{UNET}{layer}.weight": expected.float()} | rest)
    assert metadata_of(baked.path)["config"] == '{"vocoder": {}}'


def test_an_alpha_in_the_header_is_folded_once_by_a_stack_and_a_bake(merge, bake, save):
    path = save(lora({"x": pair()}), metadata={"lora_alpha": "8"})
    stacked = merge(path, path, method="stack", strength=[0, 1])
    assert_near(changes(stacked.tensors)["x"], 4 * change(*pair()))
    for adapter in (path, stacked.path):
        assert_near(bake({"x.weight": W}, adapter)["x.weight"], W + 4 * change(*pair()))


@pytest.mark.parametrize("owner", [0, 1])
def test_a_scalar_that_one_input_lacks_is_copied_and_listed(merge, owner):
    models = [{"x.weight": W}, {"x.weight": W}]
    models[owner]["logit_scale"] = torch.tensor(4.5)
    merged = merge(*models)
    assert torch.equal(merged["logit_scale"], torch.tensor(4.5))
    assert merged.reason("logit_scale").startswith("copied")
    assert "logit_scale" in merged.markdown


@pytest.mark.parametrize("key", ["<a>", "emb_params"])
def test_embeddings_under_two_keys_give_one(merge, key):
    other = "emb_params" if key == "<a>" else "<a>"
    assert list(merge({key: noise(1, 8)}, {other: noise(1, 8)}).tensors) == [key]


def test_memory_does_not_follow_the_number_of_layers(merge, plan, bake, save, tmp_path):
    model = save({f"l.{i}.weight": noise(256, 256) for i in range(200)})
    adapter = save(lora({f"l.{i}": pair(256, 256) for i in range(200)}))
    merge(*[{"x.weight": W}] * 8)
    bake({"x.weight": W}, lora({"x": pair()}))
    baking = plan_bake(BakeRequest(inputs=[model, adapter], output=str(tmp_path / "baked")))
    for planned in (plan(*[model] * 8), baking):
        assert peak_bytes(planned) < model.stat().st_size / 4


@pytest.mark.parametrize("options", [{"method": "delta"}, {"method": "stack", "rank": 3}])
def test_delta_and_stack_expand_no_plain_layer(merge, plan, options):
    inputs = [lora({f"l.{i}": pair(2048, 2048, r, i + r) for i in range(100)}) for r in (2, 4)]
    merge(lora({"x": pair()}), lora({"x": pair(seed=1)}), **options)
    assert peak_bytes(plan(*inputs, **options)) < 2048 * 2048
