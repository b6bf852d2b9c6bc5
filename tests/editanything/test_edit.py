"""The command from end to end, and what is refused before any weight is read."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from editanything.keys import in_module
from editanything.machine import Machine
from editanything.placement import LTX_2_3, Workload, place
from editanything.runtime.editor import Editor
from engine.errors import StudioError
from tests.editanything.clips import frames_of, sound_of, write_clip
from tests.ltx import moving_pattern, random_checkpoint

GB = 10**9


@pytest.mark.parametrize("build", ["first", "continuation"])
def test_an_edit_is_the_same_split_or_not(cli, tiny, tmp_path, build):
    guide = write_clip(tmp_path / "in.mp4", moving_pattern(20, 70, 100), sound="aac", rotation=90)
    cli("split", getattr(tiny, build), "-o", tmp_path / "halves")
    [standard] = tmp_path.glob("halves/*.standard.safetensors")
    for name, lora in (("whole", getattr(tiny, build)), ("split", standard), ("again", standard)):
        inputs = ["--guide", guide, "--reference", tiny.reference, "--lora", lora]
        outputs = ["-o", tmp_path / name, "--report", tmp_path / f"{name}.json"]
        cli("edit", "--prompt", "Add a cat", "--model", tiny.model, *inputs, *outputs)
    whole, split, again = (frames_of(tmp_path / f"{n}.mp4") for n in ("whole", "split", "again"))
    assert whole.shape == (17, 64, 96, 3)
    assert whole.std() > 5
    assert (whole == split).all()
    assert (whole == again).all()
    seconds, pitch = pytest.approx(17 / 24, abs=0.03), pytest.approx(440, abs=3)
    assert sound_of(tmp_path / "split.mp4") == ("aac", seconds, pitch)
    report = json.loads((tmp_path / "again.json").read_text())
    assert (report["build"], report["warnings"], report["sampling"]["steps"]) == (build, [], 8)
    assert set(report["reused"]) == {"prompt", "guide", "reference", "model"}


@pytest.fixture
def halves(save):
    def write(name, *, continuation=True, metadata=None, **sizes):
        tensors = random_checkpoint(continuation=continuation, **sizes)
        return [
            save({k: v for k, v in tensors.items() if in_module(k) == half}, path, metadata)
            for half, path in enumerate(
                (f"{name}.standard.safetensors", f"{name}.module.safetensors")
            )
        ]

    return write


def test_a_plain_lora_needs_no_module_or_reference(generate, edit_plan, halves):
    options = {"lora": halves("plain")[0], "reference": None}
    assert generate(**options).isfinite().all()
    report = edit_plan(**options).report
    assert (report.build, report.sources.module, report.warnings) == (None, None, [])


def test_halves_that_do_not_belong_together(edit_plan, halves, tiny):
    first = halves("a_ref_adaln_proj-role_embedding", continuation=False)
    one, other = (halves(name, metadata={"editanything.pair_id": name}) for name in "bc")
    for lora, module, cause in (
        (first[0], one[1], "continuation build, and a_.* is from the first"),
        (one[0], other[1], "from another checkpoint"),
        (one[1], one[0], "is a module. Give it as --module"),
        (one[0], other[0], "is no EditAnything module"),
        (tiny.first, first[1], "is unsplit"),
        (halves("wide", width=64)[0], None, "is for 64x64, but the model needs 32x32"),
        (one[0], halves("wide", width=64)[1], "is for 64x64, but the model needs 32x32"),
    ):
        with pytest.raises(StudioError, match=cause):
            edit_plan(lora=lora, module=module)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("ref_adaln_proj.proj.weight", torch.ones(192, 16), "192x16, but the model needs 288x16"),
        ("ref_visual_proj.norm.bias", None, "norm.bias is missing"),
        ("role_embedding.embedding.weight", torch.ones(1, 64), "needs 1x128"),
        ("diffusion_model.transformer_blocks.0.attn1.to_q.dora_scale", torch.ones(32), "DoRA"),
        ("diffusion_model.transformer_blocks.48.attn1.to_q.diff", torch.ones(32, 32), "not have"),
        ("something.else", torch.ones(1), "belongs to no LoRA layer"),
    ],
)
def test_tensors_that_do_not_fit(edit_plan, save, tiny, key, value, cause):
    tensors = {
        k: v for k, v in (load_file(tiny.continuation) | {key: value}).items() if v is not None
    }
    with pytest.raises(StudioError, match=cause):
        edit_plan(lora=save(tensors))


def test_untrained_blocks_are_refused_unless_forced(edit_plan):
    for option in ({"ref_start_block": 11}, {"ref_end_block": 36}):
        with pytest.raises(StudioError, match="trained in blocks 12 to 35"):
            edit_plan(**option)
        assert len(edit_plan(force=True, **option).ref_blocks) == 25
    with pytest.raises(StudioError, match="no range among the 48 blocks"):
        edit_plan(ref_end_block=48, force=True)


@pytest.mark.parametrize(
    ("build", "options", "warning"),
    [
        ("first", {"ref_context_scale": 0.02}, "--ref-context-scale has no effect without a mod"),
        ("first", {"enable_role_embedding": False}, "trained with the role embedding"),
        ("continuation", {"enable_role_embedding": True}, "trained without the role embedding"),
        ("continuation", {"role_strength": 2}, "--role-strength has no effect while the role"),
        ("continuation", {"ref_context_scale": 0, "ref_token_scale": 1}, "--ref-token-scale has"),
    ],
)
def test_a_knob_that_does_not_suit_the_build_is_warned_of(edit_plan, tiny, build, options, warning):
    [found] = edit_plan(lora=getattr(tiny, build), **options).report.warnings
    assert warning in found


def test_without_a_reference_its_knobs_are_warned_of(edit_plan, tiny):
    knobs = {"adaln_scale": 1, "ref_strength": 0.5, "strength_model": 2, "guide_strength": 0.5}
    assert edit_plan(lora=tiny.first, reference=None, **knobs).report.warnings[1:] == [
        "--adaln-scale has no effect without a reference.",
        "--ref-strength has no effect without a reference.",
    ]


def test_the_knobs_default_to_the_training_values(edit_plan):
    assert (
        edit_plan().report.knobs.items()
        >= {
            "strength_model": 1,
            "adaln_scale": 2,
            "ref_context_scale": 0.01,
            "ref_token_scale": 0.25,
            "ref_start_block": 12,
            "ref_end_block": 35,
            "ref_init_from": "attn2",
            "enable_role_embedding": False,
        }.items()
    )


def test_sizes_that_were_changed_are_told(edit_plan):
    assert edit_plan(width=70, height=32, frames=20).report.warnings == [
        "The size is 64x32, as sides are multiples of 32.",
        "The result has 9 frames, as the guide has 9.",
    ]


def test_the_model_decides_on_sampling_and_must_be_ltx_2_3(edit_plan, tiny, tmp_path):
    model = shutil.copytree(tiny.model, tmp_path / "mine")
    (model / "scheduler/scheduler_config.json").write_text('{"use_dynamic_shifting": true}')
    assert edit_plan(model=model).report.sampling.passes == 3
    config = model / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"cross_attn_mod": False}))
    with pytest.raises(StudioError, match="another version of LTX-2"):
        edit_plan(model=model)
    with pytest.raises(StudioError, match="has no transformer folder"):
        edit_plan(model=tiny.first)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{part}/config.json" for part in ("vae", "connectors", "text_encoder")),
        *("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"),
    ],
)
def test_a_model_that_lacks_a_small_file(edit_plan, tiny, tmp_path, name):
    model = shutil.copytree(tiny.model, tmp_path / "mine")
    (model / name).unlink()
    with pytest.raises(StudioError, match=name.partition("/")[2]):
        edit_plan(model=model)


@pytest.mark.parametrize(
    ("part", "key"),
    [
        ("vae", "latents_std"),
        ("connectors", "video_text_proj_in.weight"),
        ("text_encoder", "layers.1.mlp.up_proj.weight"),
    ],
)
def test_a_missing_weight_is_not_made_up(generate, tiny, tmp_path, part, key):
    model = shutil.copytree(tiny.model, tmp_path / "mine")
    [path] = (tiny.model / part).glob("*.safetensors")
    kept = {name: value for name, value in load_file(path).items() if not name.endswith(key)}
    save_file(kept, model / part / path.name, {"format": "pt"})
    with pytest.raises(StudioError, match=f"{part}: has no .*{key}"):
        generate(model=model)


def test_a_part_that_its_library_cannot_load(generate, tiny, tmp_path):
    model = shutil.copytree(tiny.model, tmp_path / "mine")
    weights = model / "vae/diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_name("mine.safetensors"))
    with pytest.raises(StudioError, match="vae: cannot be loaded"):
        generate(model=model)
    (model / "tokenizer/tokenizer.json").write_text('{"cut')
    with pytest.raises(StudioError, match="tokenizer: cannot be loaded"):
        generate(Editor(), model=model)


def test_a_small_machine_is_told_what_the_real_model_needs(edit_plan, monkeypatch):
    monkeypatch.setattr("editanything.request.probe", lambda _: Machine("cpu", "CPU", 16 * GB))
    with pytest.raises(StudioError, match=r"Distilled-Diffusers: needs a CUDA card .* 16\.0 GB"):
        edit_plan(model=None, lora=None)


@pytest.mark.parametrize(
    ("card", "frames", "storage", "offloads", "one_tile"),
    [
        (80, 31, "full", False, True),
        (48, 16, "full", False, True),
        (32, 16, "full", True, True),
        (24, 11, "fp8", False, True),
        (16, 16, "fp8", True, True),
        (12, 60, "fp8", True, False),
    ],
)
def test_placement_follows_the_free_memory(card, frames, storage, offloads, one_tile):
    machine = Machine("cuda", "card", 64 * GB, card * GB)
    chosen = place("LTX", LTX_2_3, machine, Workload(frames, 1280 * 704))
    assert (chosen.storage, chosen.offloaded_blocks > 0) == (storage, offloads)
    assert (chosen.tile == frames) == one_tile


def test_a_small_edit_leaves_room_on_the_card_for_the_next_prompt():
    """The connectors' first layer takes 1.5 GB, beside five copies of 0.4 GB of hidden states."""
    machine = Machine("cuda", "card", 64 * GB, 28 * GB)
    chosen = place("LTX", LTX_2_3, machine, Workload(2, 512 * 320))
    weights = 2 * (LTX_2_3.rest + LTX_2_3.block * (48 - chosen.offloaded_blocks))
    assert chosen.storage == "full"
    assert machine.card_bytes - weights > 4 * GB


def test_a_choice_that_does_not_fit_is_refused():
    machine = Machine("cuda", "card", 64 * GB, 24 * GB)
    with pytest.raises(StudioError, match="does not fit"):
        place("LTX", LTX_2_3, machine, Workload(2, 1024), storage="full", offload="none")
