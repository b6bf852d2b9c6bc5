"""Shards and folders in, and folders out that the real loaders take."""

import json

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from engine.errors import StudioError
from tests import reference
from tests.support import assert_near, noise, settings_with

TEXT = (
    "The river rises in the hills to the north and flows slowly through farmland before it reaches "
    "the sea. In spring, when the snow melts, it often floods the fields on both banks, and the "
    "farmers move their animals to higher ground until the water has gone down again."
)


def assert_blend_of(merged, first, second):
    assert merged.keys() == first.keys()
    for name, tensor in merged.items():
        assert_near(tensor, reference.blend_tensor([first[name], second[name]], settings_with()))


@pytest.fixture
def llamas(tmp_path):
    config = LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    models = [AutoModelForCausalLM.from_config(config) for _ in range(2)]
    models[0].save_pretrained(tmp_path / "a", max_shard_size="8KB")
    models[1].save_pretrained(tmp_path / "b")
    return [model.state_dict() for model in models]


@pytest.mark.parametrize("first", ["a", "a/model.safetensors.index.json"])
def test_a_sharded_model_gives_a_folder_that_loads(merge, llamas, tmp_path, first):
    merged = merge(tmp_path / first, tmp_path / "b", output=f"{tmp_path}/new/out/")
    assert_blend_of(AutoModelForCausalLM.from_pretrained(merged.path).state_dict(), *llamas)
    assert {p.name for p in merged.path.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


def test_folders_can_give_one_file_and_need_no_index(merge, llamas, tmp_path):
    (tmp_path / "a/model.safetensors.index.json").unlink()
    assert_blend_of(merge(tmp_path / "a", tmp_path / "b").tensors, *llamas)


@pytest.mark.usefixtures("llamas")
def test_incomplete_models_are_refused(plan, tmp_path):
    shard, index = (
        min((tmp_path / "a").glob("*.safetensors")),
        tmp_path / "a/model.safetensors.index.json",
    )
    with pytest.raises(StudioError, match=r"is one shard of \d+. Give its folder"):
        plan(shard, tmp_path / "b")
    shard.unlink()
    with pytest.raises(StudioError, match=f"{shard.name}: this shard is missing"):
        plan(tmp_path / "a", tmp_path / "b")
    index.write_text(
        json.dumps({"weight_map": {"x": "../b/model.safetensors"}}), encoding="utf-8-sig"
    )
    with pytest.raises(StudioError, match="shards that lie beside it"):
        plan(tmp_path / "a", tmp_path / "b")


@pytest.mark.usefixtures("llamas")
def test_overwriting_a_folder_spares_other_files_and_inputs(merge, plan, tmp_path):
    inputs, output = (tmp_path / "b", tmp_path / "a"), f"{tmp_path}/out/"
    (merge(*inputs, output=output).path / "notes.txt").write_text("mine")
    with pytest.raises(StudioError, match="exists already"):
        plan(*inputs, output=output)
    assert (merge(*inputs, output=output, overwrite=True).path / "notes.txt").read_text() == "mine"
    for name, cause in {"b": "is an input", "a": "holds another model's files"}.items():
        with pytest.raises(StudioError, match=cause):
            plan(*inputs, output=f"{tmp_path}/{name}/", overwrite=True)


def test_a_diffusers_pipeline_merges_by_component(merge, plan, tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unets = [UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks) for _ in range(2)]
    for name, variant, unet in zip("ab", ["fp16", None], unets, strict=True):
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / name, variant=variant)
    merged = merge(tmp_path / "a", tmp_path / "b", output=f"{tmp_path}/out/")
    loaded = DDPMPipeline.from_pretrained(merged.path).unet.state_dict()
    assert_blend_of(loaded, *(unet.state_dict() for unet in unets))
    with pytest.raises(StudioError, match="End the output with a slash"):
        plan(tmp_path / "a", tmp_path / "b")


def test_a_component_without_weights_is_refused(plan, save, tmp_path):
    for name in ("a/vae", "b/vae", "b/unet"):
        save({"w": noise(2, 2)}, f"{name}/diffusion_pytorch_model.safetensors")
    (tmp_path / "a/unet").mkdir()
    for name in ("a/model_index.json", "b/model_index.json", "a/unet/config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(StudioError, match="unet: has a configuration but no weights"):
        plan(tmp_path / "a", tmp_path / "b", output=f"{tmp_path}/out/")


@pytest.mark.usefixtures("llamas")
def test_a_folder_keeps_tied_weights_tied_and_states_its_new_dtype(merge, tmp_path):
    config = LlamaConfig.from_pretrained(tmp_path / "b", tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        tmp_path / "tied"
    )
    merged = merge(tmp_path / "tied", tmp_path / "b", output=f"{tmp_path}/out/")
    model = AutoModelForCausalLM.from_pretrained(merged.path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.dtype == torch.float32


@pytest.mark.usefixtures("llamas")
def test_an_earlier_models_template_is_not_inherited(plan, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/chat_template.jinja").touch()
    with pytest.raises(StudioError, match=r"another model's files \(chat_template.jinja"):
        plan(tmp_path / "a", tmp_path / "b", output=f"{tmp_path}/out/", overwrite=True)


def test_a_folder_of_unrelated_files_is_ambiguous(plan, save, tmp_path):
    paths = [save({"w": noise(2, 2)}, f"many/{name}.safetensors") for name in "xy"]
    with pytest.raises(StudioError, match=r"several models \(x.safetensors, y.safetensors\)"):
        plan(tmp_path / "many", paths[0])


def test_smollm2_merged_with_its_instruct_version(merge, tmp_path):
    try:
        parents = [
            snapshot_download(
                f"HuggingFaceTB/SmolLM2-135M{tag}", allow_patterns=["*.json", "model.safetensors"]
            )
            for tag in ("", "-Instruct")
        ]
    except OSError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")
    folder = merge(*parents, output=f"{tmp_path}/smol/").path
    merged, *weights = (load_file(f"{path}/model.safetensors") for path in (folder, *parents))
    for name, tensor in merged.items():
        sources = [parent[name] for parent in weights]
        expected = torch.from_numpy(reference.blend_tensor(sources, settings_with()))
        # Half a BF16 step, and float32's rounding of the two terms.
        slack = 2**-8 * expected.abs() + 1e-6 * (sources[0].abs() + sources[1].abs())
        assert ((tensor - expected).abs() <= slack).all(), name
        assert tensor.ndim < 2 or not any(torch.equal(tensor, source) for source in sources)
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        models = (
            AutoModelForCausalLM.from_pretrained(p, dtype=torch.float32) for p in (folder, *parents)
        )
        ours, *theirs = (model(tokens, labels=tokens).loss.item() for model in models)
    assert min(theirs) - 0.1 < ours < max(theirs), (ours, theirs)
