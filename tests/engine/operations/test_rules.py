"""Rules that hold across the kinds of input, and the values behind the presets' names."""

from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.execution import executor
from engine.execution.devices import cpu_processor, torch_processor
from engine.methods.cwb.settings import load_menu
from tests import reference
from tests.loras import change, changes, lora, pair
from tests.support import assert_near, metadata_of, noise, relatives, settings_with

SHARED = lora({"diffusion_model.shared": pair()})
LORA_DEFAULT = {
    "consensus_type": "median",
    "alignment_method": "similarity",
    "alignment_threshold": 0,
    "similarity_threshold": 0,
    "power_alpha": 2,
    "diversity_beta": 4,
    "rescale_norm": True,
    "global_scale": 1,
    "dynamic_similarity_contrast": False,
    "soft_comfort_bandpass": True,
    "position_weight": 0.05,
    "preserve_common_prefix": False,
}
CONTRAST = {"dynamic_similarity_contrast": True}
LORA_PRESETS = {
    "broad_sim_medn_rn_softcb": {},
    "moderate_sim_medn_rn_softcb": {"alignment_threshold": 0.0005},
    "conservative_sim_medn_rn_softcb": {"alignment_threshold": 0.0025},
    "direct_idx_medn_rn_softcb": {"alignment_method": "index"},
    "broad_sim_mean_rn_softcb": {"consensus_type": "mean"},
    "neutral_sim_medn_rn": {"diversity_beta": 0, "soft_comfort_bandpass": False},
    "focused_sim_medn_rn_dsc_softcb": CONTRAST,
    "strongfocus_sim_medn_rn_dsc_softcb": CONTRAST | {"diversity_beta": 7},
}


def test_the_lora_presets_keep_their_values():
    assert list(load_menu("lora")) == list(LORA_PRESETS)
    for name, own in LORA_PRESETS.items():
        assert settings_with(name, "lora").model_dump() == LORA_DEFAULT | own


@pytest.mark.parametrize(("menu", "count"), [("dense", 6), ("embedding", 6), ("lora", 8)])
def test_a_presets_name_says_what_is_on(menu, count):
    assert len(load_menu(menu)) == count
    for name, preset in load_menu(menu).items():
        tokens = {
            "idx": menu != "dense" and preset.alignment_method == "index",
            "sim": menu != "dense" and preset.alignment_method == "similarity",
            "mean": preset.consensus_type == "mean",
            "medn": preset.consensus_type == "median",
            "rn": preset.rescale_norm,
            "dsc": preset.dynamic_similarity_contrast,
            "softcb": preset.soft_comfort_bandpass,
            "pcp": preset.preserve_common_prefix,
        }
        assert name.split("_")[1:] == [token for token, is_on in tokens.items() if is_on]


def test_a_models_rows_are_never_reordered(merge):
    rows, config = noise(6, 10), settings_with(alignment_method="similarity", position_weight=0.5)
    merged = merge({"x.weight": rows}, {"x.weight": rows.flip(0)}, config=config)
    assert_near(merged["x.weight"], reference.blend_tensor([rows, rows.flip(0)], settings_with()))


def test_eight_loras_merge_and_nine_are_refused(merge, plan):
    pairs = [pair(12, 12, 1 + seed % 4, seed) for seed in range(9)]
    inputs = [lora({"x": factors}) for factors in pairs]
    down, up = reference.blend_pairs(pairs[:8], settings_with(menu="lora"))
    assert_near(changes(merge(*inputs[:8], method="components").tensors)["x"], up @ down)
    with pytest.raises(ValidationError, match="2 to 8 inputs, not 9"):
        plan(*inputs)


def test_a_reshaped_layer_is_kept_whole(merge):
    whole = lora({"diffusion_model.x": pair(seed=1)})
    whole["diffusion_model.x.reshape_weight"] = torch.tensor([8, 6])
    merged = merge(
        SHARED | whole, SHARED | lora({"diffusion_model.x": pair(seed=2)}), method="components"
    )
    torch.testing.assert_close(merged.tensors, SHARED | whole)


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("role", ["b_norm", "w_norm", "diff_b", "diff"])
def test_a_1d_change_that_model_a_lacks(merge, role, include):
    name, (second, third) = f"diffusion_model.n.{role}", relatives(2, 8, dtype=torch.float16)
    inputs = SHARED, SHARED | {name: second}, SHARED | {name: third}
    merged = merge(
        *inputs,
        method="components",
        include_1d_diffs=include,
        save_dtype="bf16",
        override_dtype=True,
    )
    expected = (second.float() + third.float()) / 2 if include else second
    torch.testing.assert_close(merged[name], expected, rtol=0, atol=0)


@pytest.mark.parametrize("mismatch", ["skip", "zeros", "error"])
def test_secondary_loras_of_different_shapes_follow_the_mismatch_mode(merge, mismatch):
    second, third = pair(8, 6), pair(8, 4)
    inputs = SHARED, *(SHARED | lora({"diffusion_model.x": p}) for p in (second, third))
    if mismatch == "error":
        with pytest.raises(StudioError, match=r"x is 8x4, but in1\.safetensors has it as 8x6"):
            merge(*inputs, method="components", mismatch=mismatch)
        return
    merged = merge(*inputs, method="components", mismatch=mismatch)
    found = changes(merged.tensors)["diffusion_model.x"]
    assert torch.allclose(found, change(*second)) == (mismatch == "skip")
    assert any(group.explicit_zeros for group in merged.report.lora.groups) == (mismatch == "zeros")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e5m2, torch.float4_e2m1fn_x2])
@pytest.mark.parametrize("base", [{"x.weight": noise(4, 4)}, SHARED], ids=["model", "lora"])
def test_three_low_bit_tensors_are_refused_before_any_output(plan, tmp_path, base, dtype):
    packed = {f"{n}.weight": torch.ones(4, 4, dtype=torch.uint8).view(dtype) for n in "abc"}
    with pytest.raises(StudioError, match=r"in1\.safetensors: is quantised"):
        plan(base, base | packed, output=tmp_path / "results/m")
    assert not (tmp_path / "results").exists()


def test_a_failed_retry_on_the_cpu_publishes_nothing(merge, tmp_path, monkeypatch):
    def failing(processor, error):
        def backend(*_):
            raise error

        return replace(processor, backend=backend)

    models, folder = [{"x.weight": rows} for rows in relatives(2, 4, 6)], tmp_path / "results"
    earlier = merge(*models, output=folder / "m").path.read_bytes()
    retry = failing(cpu_processor(), ZeroDivisionError())
    monkeypatch.setattr(executor, "cpu_processor", lambda: retry)
    card = failing(torch_processor("cpu"), torch.OutOfMemoryError())
    with pytest.raises(ZeroDivisionError):
        merge(*models, output=folder / "m", overwrite=True, processor=card)
    assert [path.read_bytes() for path in folder.iterdir()] == [earlier]


def test_the_sweep_writes_no_file_and_stays_out_of_the_record(merge, tmp_path):
    inputs, folder = (lora({"x": pair(seed=seed)}) for seed in (0, 1)), tmp_path / "results"
    merged = merge(*inputs, sweep=True, output=folder / "m")
    assert list(folder.iterdir()) == [merged.path]
    assert "sweep" not in metadata_of(merged.path)["cwb.merge"]


def test_filters_mismatch_and_precision_on_the_command_line(cli, save, tmp_path):
    (a, b), names = relatives(2, 4, 6), ("a.weight", "kept.weight", "gone.weight")
    inputs = save(dict.fromkeys((*names, "lone.weight"), a)), save(dict.fromkeys(names, b))
    options = "--mismatch zeros --exclude kept.* --discard g* --glob --save-dtype fp16"
    options += " --override-dtype --no-lazy-load --force-clear-cache --device cpu"
    cli("merge", *inputs, *options.split(), "-o", tmp_path / "group/m")
    tensors = load_file(tmp_path / "group/m.safetensors")
    dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    assert dtypes == {"a.weight": torch.half, "lone.weight": torch.half, "kept.weight": torch.float}
    assert_near(tensors["lone.weight"], reference.blend_tensor([a, 0 * a], settings_with()), 1e-3)
