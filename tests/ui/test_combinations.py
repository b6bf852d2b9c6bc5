"""Options together: a base with recipes, configurations, weights and FP8."""

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from tests.engine.operations.test_namings import comfy_model
from tests.support import relatives

FIRST, SECOND = "blocks.0.attn.q.weight", "blocks.1.attn.q.weight"
MODELS = [{FIRST: t, SECOND: t + 1} for t in relatives(3, 64, 64, dtype=torch.bfloat16)]


@pytest.fixture
def files(save):
    return list(map(save, MODELS))


def test_a_result_is_run_again_where_one_file_had_two_roles(cli, files, tmp_path):
    a, b, _ = files
    first, again = tmp_path / "first.safetensors", tmp_path / "again.safetensors"
    cli("merge", a, b, "--method=ties", "--base", a, "-o", first)
    assert cli("run", first, "-o", again).exit_code == 0
    assert again.read_bytes() == first.read_bytes()


def test_a_configuration_does_not_lose_its_base_in_silence(cli, files, tmp_path):
    a, b, base = files
    first, again = tmp_path / "first.safetensors", tmp_path / "again.safetensors"
    cli("merge", a, b, "--base", base, "-o", first)
    reuse = "merge", a, b, "--config", first, "--overwrite", "-o", again
    with pytest.raises(StudioError, match=f"differences from {base.name}. Give --base"):
        cli(*reuse)
    assert cli(*reuse, "--method=cwb").exit_code == 0
    cli(*reuse, "--base", base)
    assert again.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("method", ["auto", "ties"])
@pytest.mark.parametrize(
    "options", [{"weight": [0.3]}, {"blocks": "B00=0.3"}, {"weight_for": ["q=0.3"]}]
)
def test_a_lone_weight_that_would_do_nothing_is_refused(plan, files, method, options):
    with pytest.raises(StudioError, match=r"0\.3 for .* would act as 1.*add-difference"):
        plan(files[0], base=files[2], method=method, **options)


def test_a_base_of_a_related_family_needs_force(plan, save):
    tuned, base = save(comfy_model("flux", 0)), save(comfy_model("chroma", 1))
    with pytest.raises(StudioError, match=r"Chroma.*Flux.*Give --base"):
        plan(tuned, base=base, method="add-difference")
    assert plan(tuned, base=base, method="add-difference", force=True).steps


@pytest.mark.parametrize(
    ("method", "blocks", "source"),
    [("linear", "B00=0", 0), ("add-difference", "B00=0", 0), ("ties", "B00=0,0", 2)],
)
def test_an_fp8_layer_that_weights_leave_alone_keeps_its_codes(
    cli, merge, files, tmp_path, method, blocks, source
):
    fp8 = [tmp_path / f"fp8-{file.name}" for file in files]
    for file, output in zip(files, fp8, strict=True):
        cli("convert", file, "--save-dtype=fp8", "-o", output)
    base = None if method == "linear" else fp8[2]
    result = merge(
        *fp8[:2], base=base, method=method, blocks=blocks, dequantize=True, save_dtype="fp8"
    )
    expected = load_file(fp8[source])
    assert torch.equal(result[FIRST].float(), expected[FIRST].float())
    scale = f"{FIRST}_scale"
    torch.testing.assert_close(result[scale], expected[scale], rtol=2**-8, atol=0)


def test_nan_in_the_base_is_not_blamed_on_an_input_alone(merge, save, files):
    base = save(MODELS[2] | {FIRST: MODELS[2][FIRST] * torch.nan})
    assert "or the base has NaN" in merge(*files[:2], base=base, method="dare").warnings
    with pytest.raises(StudioError, match="here or in the base"):
        merge(*files[:2], base=base, method="dare", mismatch="error")


def test_an_adapter_is_not_written_into_a_models_folder(cli, save, files):
    folder = save(MODELS[0], "tuned/model.safetensors").parent
    (folder / "config.json").write_text("{}")
    with pytest.raises(StudioError, match=r"holds a model \(config\.json\)"):
        cli("extract", folder, "--base", files[2], "-o", f"{folder}/", "--overwrite")
    assert len(list(folder.iterdir())) == 2


def test_a_recipe_is_told_where_it_needs_a_list(cli, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('operation = "convert"\n[options]\ninputs = "a.safetensors"')
    with pytest.raises(StudioError, match="inputs: give a list"):
        cli("run", recipe, "-o", tmp_path / "out")
