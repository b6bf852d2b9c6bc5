"""Every spelling, and every place where alpha lives, gives the same weight change."""

import json
from functools import partial

import pytest
import torch

from engine.errors import StudioError
from engine.files.model import open_model
from engine.lora.adapter import read_adapter, require_layers
from tests.loras import KOHYA, change, changes, lora, pair
from tests.support import assert_near, metadata_of

DOWN, UP = pair(rank=4)
PLAIN = lora({"net.layer": (DOWN, UP)})
HALVED = {"net.layer": (DOWN, UP / 2), "net.own": (DOWN, UP / 2)}  # to be loaded at scale 2
SPELLINGS = [
    KOHYA,
    ("_lora.down.weight", "_lora.up.weight"),
    (".lora_A.weight", ".lora_B.weight"),
    (".lora.down.weight", ".lora.up.weight"),
    (".lora_A", ".lora_B"),
    (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
]


def assert_unchanged(merge, other):
    """In either order, for a blended and a copied layer, and again when the result is merged."""
    merge = partial(merge, method="components")
    for merged in (merge(PLAIN, other), merge(other, PLAIN)):
        assert len(merged.tensors) == 4
        assert merged.report.lora.layers == {"pairs blended": 1, "pairs copied": 1}
        assert metadata_of(merged.path).keys() == {"format", "cwb.merge"}
        for result in (merged, merge(merged.path, merged.path)):
            assert_near(
                torch.stack([*changes(result.tensors).values()]), change(DOWN, UP).expand(2, -1, -1)
            )


@pytest.mark.parametrize("suffixes", SPELLINGS)
def test_spellings(merge, suffixes):
    assert_unchanged(merge, lora(dict.fromkeys(HALVED, (DOWN, UP)), suffixes))


@pytest.mark.parametrize(
    "own",
    [
        {"alpha": torch.tensor(8)},
        {"alpha": torch.tensor([8], dtype=torch.int32)},
        {"alpha": torch.tensor(8, dtype=torch.bfloat16)},
        {"alpha": torch.tensor(1.0), "scale": torch.tensor(2.0)},
    ],
)
def test_a_layers_own_alpha_beats_the_header(merge, save, own):
    tensors = {f"{root}.{name}": value for root in HALVED for name, value in own.items()}
    assert_unchanged(merge, save(lora(HALVED, KOHYA) | tensors, metadata={"lora_alpha": "99"}))


CONFIGS = [
    {"r": 4, "lora_alpha": 8},
    {"r": 4, "lora_alpha": 4, "use_rslora": True},
    {"lora_alpha": 1, "alpha_pattern": {"ayer": 3, "layer": 8, "^net\\.own": 8, "net.layer": 5}},
    {"lora_alpha": 1, "alpha_pattern": {"(layer|own)": 8, "own": 3}},
]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", ["adapter_model.safetensors", "renamed.safetensors", ""])
def test_adapter_config(merge, save, config, name):
    tensors = lora({f"base_model.model.{root}": factors for root, factors in HALVED.items()})
    path = save(tensors, f"peft/{name or 'adapter_model.safetensors'}")
    path.with_name("adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_unchanged(merge, path if name else path.parent)


@pytest.mark.parametrize(
    "metadata",
    [
        *(
            {key: "8.0", "ss_network_alpha": "1"}
            for key in ("lora_alpha", "network_alpha", "alpha")
        ),
        *(
            {
                "lora_adapter_metadata": json.dumps(
                    {f"transformer.{k}": v for k, v in config.items()}
                )
            }
            for config in CONFIGS
        ),
    ],
)
def test_alpha_in_the_header(merge, save, metadata):
    tensors = lora({f"transformer.{root}": factors for root, factors in HALVED.items()})
    assert_unchanged(merge, save(tensors, metadata=metadata))


def test_a_stray_configuration_scales_neither_other_loras_nor_our_results(merge, save, tmp_path):
    peft = save(lora({"base_model.model.net.layer": (DOWN, UP / 2)}))
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8}')
    first = merge(peft, PLAIN).path
    assert_near(*changes(merge(first, PLAIN).tensors).values(), change(DOWN, UP))


PEFT = lora({f"base_model.model.{root}": factors for root, factors in HALVED.items()})
FITTING = {"r": 4, "lora_alpha": 8, "target_modules": ["layer", "net.own"]}
MISFITS = {
    "rank 128, but it has rank 4": {"r": 128, "lora_alpha": 128 * 32},
    "net.own rank 2": FITTING | {"rank_pattern": {"own": 2}},
    "net.own among": FITTING | {"target_modules": ["layer", "wn"]},
    "net.layer among": FITTING | {"target_modules": "layer|net.own"},
}


def configure(weights, config, name="adapter_config.json"):
    weights.with_name(name).write_text(json.dumps(config))
    return weights


def scale_of(path):
    adapter = read_adapter(open_model(path))
    require_layers(adapter)
    [scale] = {entry.patches["pair"].scale for entry in adapter.entries}
    return scale


@pytest.mark.parametrize("cause", MISFITS)
def test_a_configuration_that_contradicts_the_file_is_not_believed(plan, bake, save, cause):
    config = MISFITS[cause]
    own = configure(save(PEFT, "a/adapter_model.safetensors"), config)
    header = {"lora_adapter_metadata": json.dumps({f"unet.{k}": v for k, v in config.items()})}
    for path in (own, own.parent, save(PEFT, metadata=header)):
        with pytest.raises(StudioError, match=f"strength cannot be known.*{cause}"):
            plan(PLAIN, path)
    with pytest.raises(StudioError, match="strength cannot be known"):
        bake({"net.layer.weight": change(DOWN, UP)}, own)
    assert scale_of(configure(save(PEFT, "b/style.safetensors"), config)) == 1


def test_ranks_by_pattern_fit(save):
    config = FITTING | {"r": 16, "rank_pattern": {"^net.own": 4, "l.yer|x": 4}}
    assert scale_of(configure(save(PEFT, "adapter_model.safetensors"), config)) == 2


def test_a_stale_header_that_never_scaled_anything_is_harmless(save):
    header = {"lora_adapter_metadata": '{"transformer.r": 16, "transformer.lora_alpha": 16}'}
    assert scale_of(save(PEFT, metadata=header)) == 1


@pytest.mark.parametrize("name", ["adapter_model (1)", "adapter_model-2", "style"])
def test_a_neighbours_configuration_is_not_taken(save, name):
    first = configure(save(PEFT, "adapter_model.safetensors"), FITTING)
    with pytest.raises(StudioError, match="strength cannot be known"):
        scale_of(save(PEFT, f"{name}.safetensors"))
    assert scale_of(first) == 2


def test_a_second_download_takes_the_second_configuration(save):
    configure(save(PEFT, "adapter_model.safetensors"), FITTING)
    second = save(PEFT, "adapter_model (1).safetensors")
    assert scale_of(configure(second, {"r": 4, "lora_alpha": 12}, "adapter_config (1).json")) == 3


def test_a_configuration_that_fits_two_renamed_files_is_neithers(save):
    save(PEFT, "one.safetensors")
    with pytest.raises(StudioError, match=r"may belong to one\.safetensors"):
        scale_of(configure(save(PEFT, "two.safetensors"), FITTING))


def test_links_are_followed_to_the_configuration(save, tmp_path):
    blob, snapshot = save(PEFT, "blobs/0a1b"), tmp_path / "snapshot/adapter_model.safetensors"
    snapshot.parent.mkdir()
    snapshot.symlink_to("../blobs/0a1b")
    (link := tmp_path / "style.safetensors").symlink_to(configure(snapshot, FITTING))
    configure(link, {"r": 4, "lora_alpha": 40})  # a stray
    assert (scale_of(link), scale_of(blob)) == (2, 1)


def test_pefts_own_file_needs_its_configuration_and_the_remedy_works(save, cli):
    path = save(PEFT, "a/adapter_model.safetensors")
    with pytest.raises(StudioError, match=r"adapter_config\.json, which is not beside it"):
        scale_of(path)
    assert cli("inspect", path).exit_code == 0
    assert scale_of(configure(path, {"lora_alpha": 4}).parent) == 1


def test_trainers_that_write_no_configuration_mean_scale_1(save):
    assert scale_of(save(PEFT, "fal.safetensors")) == 1
    assert scale_of(save(PLAIN, "adapter_model.safetensors")) == 1


def test_folding_a_small_alpha_does_not_round_fp16_away(merge):
    down, up = (
        factor.half() * size for factor, size in zip(pair(64, 64, 128), (0.02, 1e-4), strict=True)
    )
    tensors = lora({"lora_unet_x": (down, up)}, KOHYA) | {"lora_unet_x.alpha": torch.tensor(1.0)}
    merged = merge(tensors, tensors)
    assert {tensor.dtype for tensor in merged.tensors.values() if tensor.ndim} == {torch.float16}
    assert_near(changes(merged.tensors)["lora_unet_x"], changes(tensors)["lora_unet_x"], 1e-3)


@pytest.mark.parametrize(
    ("tensors", "metadata"),
    [
        ({"net.layer.alpha": torch.tensor(torch.nan)}, None),
        ({}, {"lora_adapter_metadata": "{"}),
        ({}, {"alpha": "x"}),
    ],
)
def test_an_unreadable_strength_is_refused(plan, save, tensors, metadata):
    with pytest.raises(StudioError, match=r"bad.safetensors: .*strength"):
        plan(PLAIN, save(PLAIN | tensors, "bad.safetensors", metadata))
