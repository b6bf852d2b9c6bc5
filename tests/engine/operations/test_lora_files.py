"""Where a merged LoRA is written, and what is said of loading it."""

import json
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.execution.executor import execute
from engine.families.roots import parse_root
from engine.families.tables import load_table
from engine.files.header import TensorSpec
from engine.lora.adapter import Entry
from engine.lora.identity import locate
from engine.lora.naming import Naming
from engine.operations.convert.request import ConvertRequest
from engine.operations.inputs import open_inputs
from engine.operations.lora_files import OutputLayer, lora_files
from engine.operations.outputs import assemble_plan
from engine.operations.record import record_of
from engine.reports.report import JobReport
from tests.loras import change, changes, lora, pair
from tests.support import assert_near, noise

DOWN, UP = pair()
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def adapter(save):
    """A PEFT folder that loads at four times its factors' product."""

    def make(name):
        path = save(lora({"base_model.model.x": (DOWN, UP)}), f"{name}/{WEIGHTS}")
        path.with_name("adapter_config.json").write_text('{"r": 2, "lora_alpha": 8}')
        return path.parent

    return make


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_model"])
def test_pefts_file_name_means_pefts_names(merge, adapter, name):
    source, target = adapter("a"), adapter("old")
    merge(source, source, output=target / name, overwrite=True)
    config = json.loads((target / "adapter_config.json").read_text())
    assert config["lora_alpha"] == config["r"]
    assert_near(*changes(merge(target, target).tensors).values(), 4 * change(DOWN, UP))
    for names in ("comfy", "kohya", "diffusers"):
        with pytest.raises(StudioError, match=rf"{WEIGHTS}: .*{names} names.*--names peft"):
            merge(source, source, output=target / name, overwrite=True, names=names)


def test_a_folder_without_a_configuration_gives_one_with_it(merge, save, adapter):
    source, target = save(lora({"x": (DOWN, UP)}), f"a/{WEIGHTS}").parent, adapter("old")
    merge(source, source, output=f"{target}/", overwrite=True)
    assert_near(*changes(merge(target, target).tensors).values(), change(DOWN, UP))


def test_a_result_beside_a_configuration_is_not_scaled_again(merge, adapter):
    source = adapter("a")
    result = merge(source, source, output=source / "adapter_model_mix").path
    assert_near(*changes(merge(result, result).tensors).values(), 4 * change(DOWN, UP))


def test_a_peft_adapter_written_as_one_file_is_warned_of(merge, adapter, tmp_path):
    source = adapter("a") / WEIGHTS
    merged = merge(source, source)
    assert "-o FOLDER/" in merged.warnings
    assert "Where it loads is not known" in merged.markdown
    folder = merge(source, source, output=f"{tmp_path}/mix/")
    assert (folder.report.lora.loads_in, folder.warnings) == (["PEFT"], "")


@pytest.mark.parametrize(("count", "programs"), [(12, ["ComfyUI", "Forge"]), (13, ["ComfyUI"])])
def test_forge_skips_a_lora_with_many_strays(merge, count, programs):
    layer = lora({f"diffusion_model.double_blocks.{i}.img_attn.proj": pair() for i in range(19)})
    strays = {f"stray.{i}": noise(2) for i in range(count)}
    merged = merge(layer, layer | strays, names="comfy", exclude=["stray"])
    assert merged.report.lora.loads_in == programs
    assert ("Forge" in merged.warnings) == ("Forge" not in programs)
    assert "Forge" in merge(layer, layer | strays, discard=["stray"]).report.lora.loads_in


def test_pefts_configuration_gives_the_rank_after_a_cut(merge, adapter, tmp_path):
    folder = tmp_path / "cut"
    merge(adapter("a"), adapter("b"), output=f"{folder}/", method="stack", rank=3)
    config = json.loads((folder / "adapter_config.json").read_text())
    assert load_file(folder / WEIGHTS)["base_model.model.x.lora_A.weight"].shape[0] == 3
    assert config["r"] == config["lora_alpha"] == 3


@pytest.mark.parametrize("style", ["comfy", "kohya", "diffusers", "peft"])
def test_plain_factors_are_written_under_any_names_without_a_merge(save, tmp_path, style):
    name, family = "transformer_blocks.0.attn1.to_q", load_table("ltx2")
    model = save({f"{name}.weight": change(DOWN, UP).float()})
    opened = open_inputs(ConvertRequest(inputs=[model], output=str(tmp_path / "made")))
    naming = Naming(style, family)
    root = naming.root([locate(Entry(parse_root(name), []), family)])
    down, up = naming.keys("pair", root)
    layer = OutputLayer(root, TensorSpec(up, "F32", UP.shape), TensorSpec(down, "F32", DOWN.shape))
    layout = lora_files(opened, naming, [layer], record_of(opened, "convert"))

    def write(space):
        layer.write(space, UP.numpy(), DOWN.numpy())

    step = SimpleNamespace(name=root, reads=(), units=lambda _: [write])
    execute(assemble_plan(opened, layout, [step], lambda _: JobReport(warnings=[])))
    tensors = load_file(layout.files[0].path)
    assert (f"{root}.alpha" in tensors) == (style == "kohya")
    assert_near(changes(tensors)[root], change(DOWN, UP))


def test_a_peft_adapter_without_a_pair_is_refused(merge, tmp_path):
    layer = lora({"base_model.model.x": (DOWN, UP)}) | {"base_model.model.x.lora_B.bias": UP[:, 0]}
    with pytest.raises(StudioError, match="no pair is left"):
        merge(layer, layer, names="peft", discard=["weight$"], output=f"{tmp_path}/out/")
