"""`consensus run`, on recipes and on results."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from editanything.shapes import checkpoint_shapes
from engine.errors import StudioError
from engine.jobs.deployment import Deployment
from engine.jobs.service import Visitor
from tests.loras import lora, pair
from tests.support import ROOT, assert_near, metadata_of, noise, relatives
from ui.web.recipes import spelled_out
from ui.web.server import open_service

EXAMPLES = ROOT / "docs/recipes"
# The command that each example stands for.
COMMANDS = {
    "five-ratios": "merge a b --method linear --ratio 0.1,0.3,0.5,0.7,0.9",
    "add-difference": "merge a b --base base --method add-difference --weight 1 --weight 0.8 "
    "--save-dtype fp16",
    "ties": "merge a b --base base --method ties --density 0.3 --weight 2 --weight 1",
    "stack-loras": "merge style character --method stack --strength 0.7 --strength 1 --rank 4",
    "bake": "bake a style --strength 0.8",
}
LINEAR = {"inputs": ["a.safetensors", "b.safetensors"], "method": "linear"}
WEIGHT = "blocks.0.q.weight"


@pytest.fixture(autouse=True)
def files(save, tmp_path, monkeypatch):
    """The inputs are in `kept`, which is not the current folder."""
    monkeypatch.chdir(tmp_path)
    paths = {
        name: save({WEIGHT: values}, f"kept/{name}.safetensors")
        for name, values in zip(("a", "b", "c", "base"), relatives(4, 16, 16), strict=True)
    }
    for seed, name in enumerate(("style", "character")):
        factors = lora({"blocks.0.q": pair(16, 16, seed=5 * seed)})
        paths[name] = save(factors, f"kept/{name}.safetensors")
    paths["rows"] = save({"emb_params": noise(1, 768).repeat(3, 1)}, "kept/rows.safetensors")
    return paths


def recipe(options, operation="merge"):
    path = Path("kept/recipe.json")
    path.write_text(json.dumps({"operation": operation, "options": options}))
    return path


def words(command, files):
    return [files.get(word, word) for word in command.split()]


def results_in(folder):
    found = {path.name: path.read_bytes() for path in Path(folder).rglob("*.safetensors")}
    assert found
    return found


def assert_mean(path, *inputs):
    mean = sum(load_file(source)[WEIGHT].double() for source in inputs) / len(inputs)
    assert_near(load_file(path)[WEIGHT], mean)


@pytest.mark.parametrize("example", sorted(EXAMPLES.iterdir()), ids=lambda path: path.stem)
def test_an_example_does_what_its_command_does(example, cli, files):
    assert cli("run", shutil.copy(example, "kept"), "-o", "run/mix").exit_code == 0
    assert cli(*words(COMMANDS[example.stem], files), "-o", "typed/mix").exit_code == 0
    assert results_in("run") == results_in("typed")


@pytest.mark.parametrize(
    "command",
    [
        "merge a b --weight 3 --weight 1",
        "merge a b --base base --method dare --seed 7",
        "merge style character",
        "merge style character --method components",
        "bake a style --strength 0.5",
        "convert style --rank 2 --strength 0.5",
        "extract a --base base --rank 2",
        "coalesce rows",
    ],
)
def test_a_result_is_made_again_byte_for_byte(command, cli, files):
    assert cli(*words(command, files), "-o", "kept/mix").exit_code == 0
    assert cli("run", "kept/mix.safetensors", "-o", "mix").exit_code == 0
    assert Path("mix.safetensors").read_bytes() == Path("kept/mix.safetensors").read_bytes()


def test_released_results_are_made_again(cli, tmp_path):
    with tarfile.open(ROOT / "tests/data/released-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    results = list(tmp_path.glob("data/jobs/*/result/*"))
    assert len(results) == 6
    for result in results:
        for path in result.parent.parent.glob("inputs/*/*"):
            shutil.copy(path, result.parent)
        assert cli("run", result, "-o", "again", "--overwrite").exit_code == 0
        torch.testing.assert_close(
            load_file("again.safetensors"), load_file(result), rtol=1e-5, atol=1e-5
        )


def test_a_split(cli, save):
    shapes = checkpoint_shapes(8, 1, continuation=True)
    whole = save({name: noise(*shape) for name, shape in shapes.items()})
    path = recipe({"checkpoint": "absent.safetensors"}, "split")
    assert cli("run", path, "-o", "halves", "--input", f"checkpoint={whole}").exit_code == 0
    assert len(results_in("halves")) == 2


@pytest.mark.parametrize(
    ("swaps", "used"),
    [
        (["B=kept/c.safetensors"], "ac"),
        (["b.safetensors=kept/c.safetensors"], "ac"),
        (["C=kept/c.safetensors"], "abc"),
        (["b=kept/a.safetensors", "A=kept/c.safetensors"], "ca"),
    ],
)
def test_swapping_inputs(swaps, used, cli, files):
    cli("run", recipe(LINEAR), "-o", "mix", *(f"--input={swap}" for swap in swaps))
    assert_mean("mix.safetensors", *map(files.get, used))
    record = json.loads(metadata_of("mix.safetensors")["cwb.merge"])
    assert record["options"]["inputs"] == [f"{name}.safetensors" for name in used]


def test_swapping_a_taken_part(cli, save):
    first, second, third = (
        save({f"model.diffusion_model.{WEIGHT}": w, "vae.decoder.weight": 2 * w})
        for w in relatives(3, 16, 16)
    )
    path = recipe({"inputs": [str(first), str(second)], "take": ["vae=absent.safetensors"]})
    with pytest.raises(StudioError, match=r"--input vae=FILE$"):
        cli("run", path, "-o", "mix")
    cli("run", path, "-o", "mix", "--input", f"vae={third}")
    cli("run", "mix.safetensors", "-o", "again")
    name = "vae.decoder.weight"
    assert load_file("again.safetensors")[name].equal(load_file(third)[name])


def test_one_error_names_every_missing_input(cli, files):
    cli(*words("merge a b --base base --method ties -o mix", files))
    again = "run", "mix.safetensors", "-o", "again", f"--input=A={files['a']}"
    with pytest.raises(StudioError, match=r"b\.safetensors.*: --input B=FILE --input base=FILE$"):
        cli(*again)
    cli(*again, f"--input=B={files['b']}", f"--input=base={files['base']}")
    assert load_file("again.safetensors")[WEIGHT].equal(load_file("mix.safetensors")[WEIGHT])


def test_a_name_that_stood_for_two_files_is_not_guessed(cli, files):
    other = shutil.copy(files["b"], "a.safetensors")
    cli("merge", files["a"], other, "-o", "kept/mix")
    with pytest.raises(StudioError, match=r"several files.*--input A=FILE --input B=FILE"):
        cli("run", "kept/mix.safetensors", "-o", "again")


def test_a_header_reaches_only_what_is_beside_it(cli, save, files):
    options = {"inputs": [str(files["a"]), "../kept/b.safetensors", "hf://me/models/c.safetensors"]}
    record = {"cwb.merge": json.dumps({"operation": "merge", "options": options})}
    result = save({"w": noise(2)}, "theirs/result.safetensors", record)
    with pytest.raises(StudioError, match="--input A=FILE --input B=FILE --input C=FILE"):
        cli("run", result, "-o", "mix")


def test_a_result_and_its_inputs_on_the_hub(cli, hub, files):
    cli(*words("merge a b --method linear -o first", files))
    hub.publish("me/models", files["a"], files["b"], Path("first.safetensors"))
    cli("run", "hf://me/models/first.safetensors", "-o", "mix")
    assert_mean("mix.safetensors", files["a"], files["b"])


def test_a_recipe_neither_chooses_nor_overwrites_the_output(cli, files):
    path = recipe(LINEAR | {"output": "theirs", "overwrite": True})
    assert "Would write mix.safetensors" in cli("run", path, "-o", "mix", "--dry-run").stdout
    cli("run", path, "-o", "mix", "--report", "report.json")
    assert json.loads(Path("report.json").read_text())["method"] == "linear"
    assert [found.name for found in Path().rglob("theirs*")] == []
    with pytest.raises(StudioError, match="exists already"):
        cli("run", path, "-o", "mix")
    with pytest.raises(StudioError, match="is an input"):
        cli("run", path, "-o", "mix", "--overwrite", "--report", path)
    cli("run", path, "-o", "mix", "--overwrite", "--input", f"B={files['c']}")
    assert_mean("mix.safetensors", files["a"], files["c"])


@pytest.mark.parametrize(
    ("text", "swap", "message"),
    [
        ('operation = "push"\n[options]\ninputs = ["a.safetensors"]', None, "cannot 'push'"),
        ('operation = "merge"\ninputs = ["a", "b"]', None, r"under \[options\]"),
        ('operation = "merge"\nweight = [1, 2]\n[options]', None, "weight outside its options"),
        ('operation = "merge"\n[options]\ninputs = ["a", "b"]\nwieght = 1', None, "wieght"),
        ('operation = "merge"\n[options]\ninputs = 3', "B=b", "inputs"),
        ('operation = "merge"\n[options]', None, "--input A=FILE"),
        ('operation = "merge"\n[options]\ninputs = ["a", "b"]', "E=e", "It has A, B"),
        ('operation = "merge"\n[options]\ninputs = ["a", "b"]', "e", "in the form B=FILE"),
        ('operation = "merge"\n[options]\ninputs = ["a", "b\\u0000"]', None, "cannot find"),
        ("operation = ", None, "not valid JSON or TOML"),
    ],
)
def test_refusals(text, swap, message, cli):
    Path("recipe.toml").write_text(text)
    with pytest.raises(StudioError, match=message):
        cli("run", "recipe.toml", "-o", "me/mix", *(["--input", swap] if swap else []))


def test_in_the_api_a_recipe_reaches_what_its_visitor_may(files, tmp_path):
    settings = {"data_dir": tmp_path / "data", "models_dir": tmp_path, "logins": "ada:one"}
    service, visitor = open_service(Deployment.load(**settings, gpu_workers=0)), Visitor.of("me")
    shelf = shutil.copytree("kept", "checkpoints")
    run = {"recipe": "models://checkpoints/recipe.json", "output": "mix"}

    def options_from(stated):
        shutil.copy(recipe(stated), shelf)
        return spelled_out(service, visitor, "run", run)[1]

    with service.running():
        options = options_from(LINEAR | {"output": "theirs", "overwrite": True})
        assert options["inputs"] == [f"models://checkpoints/{x}.safetensors" for x in "ab"]
        assert (options["output"], options["overwrite"]) == ("mix", False)
        with pytest.raises(StudioError, match="--input A=FILE --input B=FILE"):
            options_from({"inputs": [str(files["a"]), "../kept/b.safetensors"]})
