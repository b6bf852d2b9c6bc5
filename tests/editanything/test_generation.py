"""Generation on the tiny model, as latents."""

from collections import Counter

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from editanything.runtime.autoencoder import Autoencoder, crossfade
from editanything.runtime.editor import Editor
from editanything.runtime.transformer import Block, RefAttention
from editanything.sampling import RECIPES, cut_tiles
from engine.errors import CancelledError, StudioError
from engine.progress import unwatched
from tests.editanything.stock import stock_edit
from tests.ltx import random_checkpoint, write_guide
from tests.support import assert_near

LOUD = {"ref_context_scale": 0.5, "ref_attn_lora_strength": 3, "role_strength": 20}
OFF = {"adaln_scale": 0, "ref_context_scale": 0, "ref_temporal_offset": 0}


def distance(a, b):
    return float((a - b).norm() / b.norm())


@pytest.mark.parametrize(
    ("build", "options"),
    [
        ("first", LOUD),
        ("continuation", {**LOUD, "ref_strength": 0.8, "guide_strength": 0.6, "seed": 5}),
        ("continuation", {**LOUD, "sampling": "dev", "negative_prompt": "fog", "steps": 3}),
        ("continuation", {"reference": None, "strength_model": 0.5, "stg_scale": 1}),
    ],
)
def test_equals_stock_diffusers_with_naive_hooks(generate, edit_plan, tiny, build, options):
    options = {"lora": getattr(tiny, build), "steps": 2, **options}
    assert_near(generate(**options), stock_edit(edit_plan(**options)))


def test_with_every_mechanism_off_it_is_stock_video_only_diffusers(generate, edit_plan):
    assert_near(generate(**OFF), stock_edit(edit_plan(steps=2), mechanisms=False))


def test_the_guides_size_may_be_stated_in_kohyas_way(edit_plan, save, tiny):
    lora = save(load_file(tiny.first), metadata={"ss_reference_downscale_factor": "2"})
    assert edit_plan(lora=lora, reference=None, width=128, height=64).adapters.downscale == 2


def test_a_lora_trained_on_smaller_guides(generate, edit_plan, save, tiny):
    lora = save(load_file(tiny.first), metadata={"reference_downscale_factor": "2"})
    options = {"lora": lora, "reference": None, "width": 128, "height": 64, "steps": 2}
    assert_near(generate(**options), stock_edit(edit_plan(**options)))


@pytest.mark.parametrize(
    "change",
    [
        *({name: 0.5} for name in ("adaln_scale", "ref_context_scale", "ref_token_scale")),
        *({name: 0.5} for name in ("ref_attn_lora_strength", "role_strength", "strength_model")),
        *({name: 0.5} for name in ("ref_strength", "guide_strength", "stg_scale")),
        {"ref_start_block": 13},
        {"ref_end_block": 34},
        {"ref_init_from": "attn1"},
        {"enable_role_embedding": False},
        {"ref_temporal_offset": 0},
        {"resize_mode": "stretch"},
        {"guidance_scale": 2},
        {"prompt": "Remove the cat"},
        {"seed": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_knob_changes_the_output(generate, change):
    base = {"enable_role_embedding": True, "steps": 1}
    assert not torch.equal(generate(**base), generate(**base | change))


def test_the_build_decides_on_the_role_embedding(edit_plan, tiny):
    assert edit_plan(lora=tiny.first).knobs.enable_role_embedding
    assert not edit_plan(lora=tiny.continuation).knobs.enable_role_embedding


@pytest.mark.parametrize(
    ("options", "first_blocks", "last_blocks"), [({}, 2, 2), ({"sampling": "dev"}, 4, 6)]
)
def test_ref_attn_acts_in_blocks_12_to_35_and_no_pass_is_wasted(
    generate, monkeypatch, options, first_blocks, last_blocks
):
    passes, attended = Counter(), set()
    forward, attend = Block.forward, RefAttention.__call__
    monkeypatch.setattr(
        Block, "forward", lambda b, x, *a: passes.update([b] * len(x)) or forward(b, x, *a)
    )
    monkeypatch.setattr(
        RefAttention, "__call__", lambda r, a, x: attended.add(a) or attend(r, a, x)
    )
    generate(**options)
    assert [i for i, block in enumerate(passes) if block.attn2 in attended] == [*range(12, 36)]
    assert list(passes.values()) == [first_blocks] * 28 + [last_blocks] * 20


def test_a_used_editor_gives_what_a_fresh_one_does(generate, tiny):
    fresh = generate(Editor())
    generate(lora=tiny.first, strength_model=3, prompt="Other", ref_attn_lora_strength=2)
    generate(storage="fp8", resize_mode="stretch", offload="all")
    assert torch.equal(generate(), fresh)


def test_a_changed_input_is_not_taken_from_the_cache(generate, tmp_path):
    picture = tmp_path / "picture.bmp"
    latents = []
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(picture)
        latents.append(generate(reference=picture))
    assert not torch.equal(*latents)


@pytest.mark.parametrize("storage", ["full", "fp8"])
def test_offloading_changes_nothing(generate, storage):
    assert torch.equal(generate(storage=storage, offload="all"), generate(storage=storage))


def test_the_lora_survives_fp8(generate, save):
    """Each change is far under FP8's step, so added after rounding it would vanish."""
    lora = save(random_checkpoint(rank=32))
    full, fp8 = (
        generate(lora=lora, storage=storage, strength_model=0.3)
        - generate(lora=lora, storage=storage, strength_model=0)
        for storage in ("full", "fp8")
    )
    assert 0.75 < float((full * fp8).sum() / (full * full).sum()) < 1.25
    assert distance(generate(storage="fp8"), generate()) < 0.1


def test_other_spellings_and_alphas(generate, save, tiny):
    renamed = {}
    for key, value in load_file(tiny.first).items():
        if root := key.rpartition(".lora_")[0]:
            flat = "lora_unet_" + root.removeprefix("diffusion_model.").replace(".", "_")
            renamed[f"{flat}.lora_{'down' if 'lora_A' in key else 'up'}.weight"] = value
            renamed[f"{flat}.alpha"] = torch.tensor(2.0)
        else:
            renamed["diffusion_model." + key.replace("embedding.embedding", "embedding")] = value
    renamed["diffusion_model.adaln_single.linear.weight"] = torch.ones(288, 32)
    assert_near(generate(lora=save(renamed)), generate(lora=tiny.first, strength_model=0.5))


def test_a_lora_with_nan_is_an_error(generate, save, tiny):
    weights = load_file(tiny.first)
    weights["diffusion_model.transformer_blocks.3.ff.net.2.lora_A.weight"][0, 0] = torch.nan
    with pytest.raises(StudioError, match=r"blocks\.3\.ff.* holds NaN"):
        generate(lora=save(weights))


@pytest.mark.parametrize(
    ("frames", "tiles"),
    [
        (1, [(0, 1)]),
        (73, [(0, 10)]),
        (81, [(0, 10), (7, 11)]),
        (121, [(0, 10), (7, 16)]),
        (241, [(0, 10), (7, 17), (14, 24), (21, 31)]),
    ],
)
def test_tiles(frames, tiles):
    assert [(t.start, t.stop) for t in cut_tiles((frames + 7) // 8, 10, 3)] == tiles


def test_only_the_middle_of_three_shared_frames_is_mixed():
    pieces = (torch.full((1, 1, n, 1, 1), value) for n, value in ((7, 0.0), (7, 2.0), (4, 4.0)))
    joined = torch.cat(list(crossfade(pieces, 3)), 2)
    assert joined.flatten().tolist() == [0, 0, 0, 0, 0, 1, 2, 2, 2, 3, 4, 4]


def test_the_first_tile_of_a_long_clip_is_a_short_edit(generate, tmp_path):
    guide = write_guide(tmp_path / "long.mp4", 57, 32, 32)
    tiled = generate(guide=guide, tile_frames=40)
    assert tiled.shape[2] == 8
    assert_near(tiled[:, :, :3], generate(guide=guide, frames=33)[:, :, :3], 1e-4)


def test_the_vae_in_pieces_keeps_length_and_order(tiny):
    coder = Autoencoder(tiny.model / "vae", "cpu", torch.float32)
    frames = torch.rand(81, 32, 32, 3, generator=torch.Generator().manual_seed(0)).numpy()
    with torch.inference_mode():
        whole, pieces = (coder.encode(frames, tile, unwatched) for tile in (11, 7))
        assert_near(pieces[:, :, :7], whole[:, :, :7], 1e-4)
        assert distance(pieces, whole) < distance(pieces.roll(1, 2), whole) / 2
        whole, pieces = (
            torch.cat(list(map(torch.tensor, coder.decode(whole, tile, unwatched)))).float()
            for tile in (11, 7)
        )
    assert min(range(-9, 10), key=lambda n: distance(pieces.roll(n, 0)[49:], whole[49:])) == 0


def test_the_schedules():
    distilled = [1, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875]
    assert RECIPES["distilled"].sigmas() == distilled
    dev = RECIPES["dev"].sigmas()
    assert (len(dev), dev[0], dev[-1]) == (30, 1, pytest.approx(0.1))
    assert RECIPES["dev"].model_copy(update={"steps": 1}).sigmas() == [1]


def test_progress_counts_steps_and_can_cancel(edit_plan, editor, tmp_path):
    seen = []

    def watch(progress):
        if progress.unit == "steps":
            seen.append((progress.done, progress.total))
            if progress.done == 2:
                raise CancelledError

    with pytest.raises(CancelledError):
        editor.edit(edit_plan(), tmp_path / "never.mp4", watch)
    assert seen == [(0, 8), (1, 8), (2, 8)]
