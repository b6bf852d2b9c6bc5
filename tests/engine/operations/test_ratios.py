"""Several ratios in one job give what their own jobs give, from one reading of the inputs."""

import json
from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.execution.devices import cpu_processor
from engine.execution.executor import execute
from engine.execution.workspace import Workspace
from engine.files.reader import Reader
from engine.operations.merge.ratios import plan_ratios
from engine.operations.merge.request import MergeRequest
from tests.loras import lora, pair
from tests.support import assert_near, metadata_of, noise, relatives

MIXTURES = {"0": (1, 0), "0.25": (0.75, 0.25), "0.7": (0.3, 0.7), "1": (0, 1)}


@pytest.fixture
def models(save):
    """A, B and their base."""
    columns = relatives(3, 40, 24), relatives(3, 40, seed=9), relatives(3, 6, 300, seed=20)
    return [
        save({"w": w, "b": b, "wide": wide, "ids": torch.arange(5)}, f"{name}.safetensors")
        for name, w, b, wide in zip(("a", "b", "base"), *columns, strict=True)
    ]


@pytest.fixture
def ratios(tmp_path):
    def plan(*inputs, ratio="0,0.25,0.7,1", output="mix", **options):
        output = f"{tmp_path}/{output}"
        return plan_ratios(MergeRequest(inputs=inputs, output=output, ratio=ratio, **options))

    return plan


def assert_same(path, own):
    found, wanted = (p.read_bytes() for p in (path, own.path))
    assert load_file(path).keys() == own.tensors.keys()
    found, wanted = (data[8 + int.from_bytes(data[:8], "little") :] for data in (found, wanted))
    assert found == wanted
    assert metadata_of(path)["cwb.merge"] == metadata_of(own.path)["cwb.merge"]


@pytest.mark.parametrize(
    "method", ["cwb", "linear", "slerp", "add-difference", "ties", "dare", "dare-ties"]
)
def test_each_model_is_its_own_jobs(method, models, ratios, merge, tmp_path):
    options = {"method": method}
    if method not in {"cwb", "linear", "slerp"}:
        options["base"] = models[2]
    small_tiles = replace(cpu_processor(), tile_bytes=512)
    report = execute(ratios(*models[:2], **options), processor=small_tiles)
    assert len(list((tmp_path / "mix").iterdir())) == len(MIXTURES)
    for (name, shares), result in zip(MIXTURES.items(), report.results, strict=True):
        weight = (1, float(name)) if method == "add-difference" else shares
        own = merge(*models[:2], weight=weight, tile_bytes=512, **options)
        assert_same(tmp_path / f"mix/mix-{name}.safetensors", own)
        assert result.report.rows == own.report.rows


def test_fp8_results_are_their_own_jobs(save, ratios, merge, tmp_path):
    inputs = [save({"blocks.0.attn.to_q.weight": w}) for w in relatives(2, 256, 256)]
    execute(ratios(*inputs, save_dtype="fp8"))
    for name, weight in MIXTURES.items():
        own = merge(*inputs, weight=weight, save_dtype="fp8")
        assert_same(tmp_path / f"mix/mix-{name}.safetensors", own)


@pytest.mark.parametrize("method", ["auto", "components", "delta", "stack"])
def test_each_lora_is_its_own_jobs(method, save, ratios, merge, tmp_path):
    inputs = [save(lora({"blocks.0.q": pair(16, 16, seed=seed)})) for seed in (0, 5)]
    execute(ratios(*inputs, method=method))
    for name, mixture in MIXTURES.items():
        option = {"strength" if method == "stack" else "weight": mixture}
        own = merge(*inputs, method=method, **option)
        assert_same(tmp_path / f"mix/mix-{name}.safetensors", own)


def test_each_embedding_is_its_own_jobs(save, ratios, merge, tmp_path):
    inputs = [save({"emb_params": rows}) for rows in relatives(2, 3, 768)]
    execute(ratios(*inputs))
    for name, weight in MIXTURES.items():
        assert_same(tmp_path / f"mix/mix-{name}.safetensors", merge(*inputs, weight=weight))


@pytest.mark.parametrize("method", ["cwb", "linear", "slerp"])
def test_five_ratios_read_as_much_as_one_job(method, save, ratios, merge, monkeypatch):
    small_tiles = replace(cpu_processor(), tile_bytes=512)
    inputs, counts, read = [save({"w": w}) for w in relatives(2, 40, 24)], [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda *given: counts.append(given[3].nbytes) or read(*given)
    )
    merge(*inputs, method=method, processor=small_tiles)
    one_job = sum(counts)
    plan = ratios(*inputs, ratio=[0.1, 0.3, 0.5, 0.7, 0.9], method=method)
    counts.clear()
    execute(plan, processor=small_tiles)
    assert 0 < sum(counts) <= one_job


def test_a_failure_in_one_result_publishes_none(save, ratios, tmp_path):
    a, base = noise(4, 4), noise(4, 4, seed=1)
    inputs = [save({"w": t.half()}) for t in (a, base + 2000, base)]
    plan = ratios(*inputs[:2], base=inputs[2], method="add-difference", ratio=[1, 100], force=True)
    with pytest.raises(StudioError, match="too large"):
        execute(plan)
    assert sorted(tmp_path.iterdir()) == inputs


def test_a_retry_on_the_cpu_counts_each_result_once(models, ratios, monkeypatch):
    write, failures = Workspace.write, [MemoryError]

    def failing_once(space, name, *rest):
        if (space.output_prefix, name) == ("1:", "w") and failures:
            raise failures.pop()
        write(space, name, *rest)

    wanted = execute(ratios(*models[:2], ratio=[0.4, 0.6], output="plain"))
    monkeypatch.setattr(Workspace, "write", failing_once)
    processor = replace(cpu_processor(), out_of_memory=MemoryError)
    report = execute(ratios(*models[:2], ratio=[0.4, 0.6]), processor=processor)
    assert report.run.retried_on_cpu == ["w"]
    assert [r.report.rows for r in report.results] == [r.report.rows for r in wanted.results]


def test_model_folders_give_a_folder_each(save, ratios, tmp_path):
    for name, w in zip("ab", relatives(2, 4, 6), strict=True):
        save({"w": w}, f"{name}/model.safetensors").with_name("config.json").write_text("{}")
    execute(ratios(tmp_path / "a", tmp_path / "b", ratio=[0.2, 0.8], output="mix/"))
    files = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("mix/*/*"))
    names = "config.json", "model.safetensors"
    assert files == [f"mix/mix-{ratio}/{name}" for ratio in (0.2, 0.8) for name in names]


def test_inputs_are_streamed_once(save, cli, hub, tmp_path):
    hub.publish("me/m", *(save({"w": w}) for w in relatives(2, 512, 1024)))
    merge = "merge", "hf://me/m/in0.safetensors", "hf://me/m/in1.safetensors", "--stream"
    cli(*merge, "-o", tmp_path / "one", "--ratio", "0.2")
    one_job = len(hub.ranges)
    hub.ranges.clear()
    cli(*merge, "-o", tmp_path / "mix", "--ratio", "0.2,0.4,0.6")
    assert 0 < len(hub.ranges) <= one_job
    own = load_file(tmp_path / "one.safetensors")
    assert load_file(tmp_path / "mix/mix-0.2.safetensors")["w"].equal(own["w"])


def test_the_command(models, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "merge", *models[:2], "--method", "linear", "-o", "mix.safetensors"
    several = *command, "--ratio", "0.2,0.5", "--ratio", "1"
    assert "Would write 3 results into mix/" in cli(*several, "--dry-run").stdout
    assert not (tmp_path / "mix").exists()
    done = cli(*several, "--report", "r.json", "--report", "r.html")
    assert "mix-0.5.safetensors" in done.stdout
    assert "At 1: a.safetensors has weight 0" in done.stderr
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["ratio"] for result in results] == [0.2, 0.5, 1]
    a, b = (load_file(path)["w"].double() for path in models[:2])
    assert_near(load_file("mix/mix-0.2.safetensors")["w"], 0.8 * a + 0.2 * b)
    with pytest.raises(StudioError, match="exists already"):
        cli(*several)
    assert cli(*several, "--overwrite").exit_code == 0
    # One ratio is an ordinary merge, and replaces the weights of a reused record.
    assert cli(*command, "--ratio", "0.9", "--config", "mix/mix-0.2.safetensors").exit_code == 0
    assert_near(load_file("mix.safetensors")["w"], 0.1 * a + 0.9 * b)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": [30, 50]}, "from 0 to 1"),
        ({"ratio": "0.5,0.50"}, "each ratio once"),
        ({"ratio": "half"}, "valid number"),
        ({"ratio": [n / 20 for n in range(13)]}, "up to 12"),
        ({"ratio": 0.5, "weight": [1, 2]}, "not both"),
        ({"ratio": 0.5, "method": "stack", "strength": [1, 2]}, "not both"),
        ({"ratio": 0.5, "inputs": list("abc")}, "for two inputs"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValidationError, match=message):
        MergeRequest.model_validate({"inputs": ["a", "b"], "output": "mix"} | options)
