"""What is not understood is refused by name, and what only looks odd is understood."""

import json

import pytest
import torch

from engine.errors import StudioError
from engine.families.experts import expert_of
from engine.files.model import open_model
from engine.operations.bake.report import describe_bake
from engine.reports.render import to_markdown
from tests.loras import KOHYA, change, changes, lora, pair
from tests.support import assert_near, noise

Q, SQUARE = "blocks.0.self_attn.q", pair(8, 8)
WAN = {f"{Q}.weight": noise(8, 8), "blocks.0.modulation": noise(1, 6, 8)}
WAN |= {"head.modulation": noise(1, 2, 8)}
WAN_LORA = lora({f"diffusion_model.{Q}": SQUARE})


def test_z_images_split_attention_is_baked_into_its_fused_weight(bake):
    """The model holds six layers and nothing else."""
    model, layers = {}, {}
    for i in range(6):
        model[f"layers.{i}.attention.qkv.weight"] = torch.zeros(144, 48)
        model[f"layers.{i}.attention.out.weight"] = torch.zeros(48, 48)
        model[f"layers.{i}.feed_forward.w1.weight"] = torch.zeros(128, 48)
        for j, name in enumerate(["to_q", "to_k", "to_v", "to_out.0"]):
            layers[f"diffusion_model.layers.{i}.attention.{name}"] = pair(48, 48, seed=4 * i + j)
        layers[f"diffusion_model.layers.{i}.feed_forward.w1"] = pair(128, 48)
    baked, root = bake(model, lora(layers)), "diffusion_model.layers.5.attention.to_"
    thirds = torch.cat([change(*layers[root + part]) for part in "qkv"])
    assert_near(baked["layers.5.attention.qkv.weight"], thirds)
    assert_near(baked["layers.5.attention.out.weight"], change(*layers[f"{root}out.0"]))
    assert not baked.warnings


def test_both_namings_of_flux_2_are_one_layer(bake, merge):
    double = [
        (f"double_blocks.{i}.img_mlp.0", f"transformer_blocks.{i}.ff.linear_in", 192)
        for i in range(5)
    ]
    single = "single_transformer_blocks.{}.attn.to_qkv_mlp_proj"
    layers = double + [(f"single_blocks.{i}.linear1", single.format(i), 288) for i in range(20)]
    native = lora({f"diffusion_model.{name}": pair(rows, 32) for name, _, rows in layers})
    other = lora({f"transformer.{name}": pair(rows, 32, seed=1) for _, name, rows in layers})
    baked = bake(
        {f"{name}.weight": torch.zeros(rows, 32) for name, _, rows in layers}, other
    ).tensors
    stacked = changes(merge(other, native, method="stack").tensors)
    for name, _, rows in layers:
        first, second = change(*pair(rows, 32)), change(*pair(rows, 32, seed=1))
        assert_near(baked[f"{name}.weight"], second)
        assert_near(stacked[f"diffusion_model.{name}"], first + second)


@pytest.mark.parametrize("options", [{}, {"rank": 2}, {"names": "kohya"}])
def test_diff_m_changes_a_blocks_modulation(bake, merge, options):
    shift = noise(1, 6, 8, seed=3)
    adapter = WAN_LORA | {"diffusion_model.blocks.0.diff_m": shift}
    stacked = merge(adapter, WAN_LORA, method="stack", strength=[0.5, 1], **options)
    [found] = (tensor for name, tensor in stacked.tensors.items() if name.endswith("0.diff_m"))
    assert_near(found, 0.5 * shift)
    baked = bake(WAN, stacked.path, strength=[3])
    assert_near(baked["blocks.0.modulation"], WAN["blocks.0.modulation"] + 1.5 * shift)


def test_ai_toolkits_magnitude_is_dora(bake, merge):
    name, weight = "transformer_blocks.0.img_mlp.net.2", noise(8, 8)
    lengths = weight.norm(dim=1) * (1 + 0.05 * noise(8).tanh())
    root, summed = f"diffusion_model.{name}", weight + change(*SQUARE)
    dora = lora({root: SQUARE}) | {f"{root}.magnitude": lengths}
    expected = lengths[:, None] * summed / summed.norm(dim=1, keepdim=True)
    assert_near(bake({f"{name}.weight": weight}, dora)[f"{name}.weight"], expected)
    with pytest.raises(StudioError, match="is a DoRA layer"):
        merge(dora, lora({root: SQUARE}), method="stack")


def test_an_unknown_suffix_is_refused_unless_an_option_settles_it(bake, merge):
    name = f"diffusion_model.{Q}.lora_gate"
    odd = WAN_LORA | {name: noise(8)}
    for run, first in ((merge, WAN_LORA), (bake, WAN)):
        with pytest.raises(StudioError, match=f"{name} has no suffix of a known kind"):
            run(first, odd)
    assert name not in merge(WAN_LORA, odd, discard=["gate"]).tensors
    assert merge(WAN_LORA, odd, exclude=["gate"])[name].equal(odd[name])
    assert name in bake(WAN, odd, strength_for=["gate=0"]).report.loras[0].left_out
    bundled = WAN_LORA | {"bundle_emb.cat.emb_params": noise(2, 8)}
    assert "bundle_emb.cat.emb_params" in merge(WAN_LORA, bundled).tensors


def test_a_layer_is_left_out_only_if_the_model_is_known_to_lack_it(bake):
    proj, modulation = (f"double_blocks.0.{name}" for name in ("img_attn.proj", "img_mod.lin"))
    adapter = lora(
        {f"diffusion_model.{proj}": SQUARE, f"diffusion_model.{modulation}": pair(48, 8)}
    )
    adapter |= lora({"lora_te1_text_model_encoder_layers_0_mlp_fc1": pair()}, KOHYA)
    flux = {f"{proj}.weight": torch.zeros(8, 8)}
    baked = bake(flux | {"distilled_guidance_layer.norms.0.scale": noise(8)}, adapter)
    assert_near(baked[f"{proj}.weight"], change(*SQUARE))
    assert list(baked.report.loras[0].left_out.values()) == [
        "this Chroma model has no such layer",
        "the model has no such text encoder",
    ]
    with pytest.raises(StudioError, match=f"{modulation} finds no weight"):
        bake(flux, adapter)


def test_a_flux_lora_is_not_baked_into_hunyuan_video_though_it_fits(bake):
    model = {f"double_blocks.{i}.img_attn.proj.weight": noise(8, 8) for i in range(20)}
    model |= {f"single_blocks.{i}.linear2.weight": noise(8, 40) for i in range(40)}
    model["txt_in.individual_token_refiner.blocks.0.norm1.weight"] = noise(8)
    flux = lora({f"lora_unet_double_blocks_{i}_img_attn_proj": SQUARE for i in range(19)}, KOHYA)
    with pytest.raises(StudioError, match=r"is a LoRA for Flux, and .* is HunyuanVideo"):
        bake(model, flux)
    assert bake(model, flux, force=True).report.loras[0].applied == 19


def test_unknown_inputs_that_may_spell_a_weight_in_two_ways_are_refused(merge):
    shared = {"diffusion_model.stage.0.mlp": pair()}
    fused = lora(shared | {"diffusion_model.stage.0.qkv": pair(24, 8)})
    split = lora(shared | {f"diffusion_model.stage.0.to_{x}": SQUARE for x in "qkv"})
    with pytest.raises(StudioError, match=r"stage.0.to_k may be another name for .*stage.0.qkv"):
        merge(fused, split, method="stack")
    assert len(changes(merge(fused, split, method="stack", force=True).tensors)) == 5
    assert len(changes(merge(lora(shared), split, method="stack").tensors)) == 4


@pytest.mark.parametrize(
    ("known", "root", "names", "cause"),
    [
        ({}, "transformer.stage.0.q", "kohya", "in no known family, so its kohya name"),
        ({}, "diffusion_model.stage.0.q", "diffusers", "in no known family, so its diffusers name"),
        (WAN_LORA, "transformer.stage.0.q", "comfy", "no layer of Wan, so its comfy name"),
        (WAN_LORA, "lora_te_encoder_block_0_layer_0_SelfAttention_q", "diffusers", "passes over"),
    ],
)
def test_names_that_would_be_skipped_are_not_written(merge, known, root, names, cause):
    adapter = known | lora({root: SQUARE})
    with pytest.raises(StudioError, match=f"{root} is .*{cause}"):
        merge(adapter, adapter, names=names)


@pytest.mark.parametrize(
    ("roots", "names", "programs"),
    [
        (["unet.down_blocks.0.attentions.0.proj_in"], "kohya", 4),
        (["lora_unet_double_blocks_0_img_attn_proj"], "kohya", 3),
        (["lora_unet_double_blocks_0_img_attn_proj", "lora_unet_img_in"], "diffusers", 3),
        (["transformer.single_transformer_blocks.0.attn.to_q"], "diffusers", 3),
        (["lora_unet_joint_blocks_0_x_block_attn_proj"], "diffusers", 2),
        (["diffusion_model.layers.0.attention.to_q"], "diffusers", 2),
        (["lora_unet_blocks_0_self_attn_q"], "comfy", 2),
        (["transformer.stage.0.q"], "comfy", 0),
    ],
)
def test_default_names_load_in_most_programs(merge, roots, names, programs):
    adapter = lora(dict.fromkeys(roots, SQUARE))
    report = merge(adapter, adapter).report.lora
    assert (report.names, len(report.loads_in)) == (names, programs)


def test_chromas_t5_stays_its_first_encoder(merge):
    roots = [
        "lora_unet_double_blocks_0_img_attn_proj",
        "lora_te1_encoder_block_0_layer_0_SelfAttention_q",
    ]
    adapter = lora(dict.fromkeys(roots, SQUARE), KOHYA)
    merged = merge(adapter, adapter)
    assert (merged.report.lora.family, roots[1] in changes(merged.tensors)) == ("Chroma", True)


@pytest.mark.parametrize(
    ("name", "expert"),
    [
        ("wan2.2_i2v_high_noise_14B_fp16", "high"),
        ("Wan22-I2V-LowNoise", "low"),
        ("dance_HIGH_style", "high"),
        ("dance-low-e40", "low"),
        ("danceHigh", "high"),
        ("high_heels_low_noise", "low"),
        ("low_noise_model/diffusion_pytorch_model", "low"),
        ("high_heels", None),
        ("slow_glow_highway", None),
        ("high_noise_and_low_noise", None),
    ],
)
def test_the_expert_in_a_name(save, name, expert):
    assert expert_of(open_model(save(WAN_LORA, f"{name}.safetensors"))) == expert


@pytest.mark.parametrize("tensors", [(WAN, WAN), (WAN_LORA, WAN_LORA), (WAN, WAN_LORA)])
def test_files_for_different_experts_are_refused(merge, bake, save, tensors):
    run = merge if tensors[0] is tensors[1] else bake
    high, low = (
        save(tensors[0], "a_high_noise.safetensors"),
        save(tensors[1], "b_low_noise.safetensors"),
    )
    with pytest.raises(StudioError, match=r"b_low_noise.* low-noise expert, and a_high.*--force"):
        run(high, low)
    assert run(high, low, force=True).path.exists()


def test_a_lora_goes_into_its_own_expert_of_a_folder(bake, save, tmp_path):
    weight, experts = "blocks.0.attn1.to_q.weight", {"high": "transformer", "low": "transformer_2"}
    model = {weight: torch.zeros(8, 8), "condition_embedder.time_proj.weight": noise(48, 8)}
    model["blocks.0.ffn.net.2.weight"] = noise(8, 8)
    for component in experts.values():
        save(model, f"wan/{component}/diffusion_pytorch_model.safetensors")
    (tmp_path / "wan/model_index.json").write_text(json.dumps({}))
    low, plain = (save(WAN_LORA, f"{name}.safetensors") for name in ("dance_low_noise", "dance"))
    for expert, adapter, options in (("low", low, {}), ("high", plain, {"expert": "high"})):
        baked = bake(tmp_path / "wan", adapter, output=f"{tmp_path}/{expert}/", **options)
        assert baked.report.changed == [f"{experts[expert]}/{weight}"]
        assert f"is in the {expert}-noise expert" in to_markdown(describe_bake(baked.report))
    with pytest.raises(StudioError, match="Add --expert high or --expert low"):
        bake(tmp_path / "wan", plain, output=f"{tmp_path}/out/")
    with pytest.raises(StudioError, match="low-noise expert, but --expert says high"):
        bake(tmp_path / "wan", low, output=f"{tmp_path}/out/", expert="high")


@pytest.mark.parametrize("name", ["style_low_final", "wan2.2-low-mychar", "style_LN"])
def test_a_doubtful_name_counts_against_the_other_expert(merge, save, name):
    with pytest.raises(StudioError, match="low-noise expert"):
        merge(*(save(WAN_LORA, f"{stem}.safetensors") for stem in ("style_HIGH", name)))
