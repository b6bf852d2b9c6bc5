import json
import os
import re
import subprocess
import sys
import tomllib
from typing import get_args

import pytest
from packaging.requirements import Requirement
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.methods.cwb.settings import Menu, load_menu
from tests import reference
from tests.loras import lora, pair
from tests.served import COMMAND
from tests.support import ROOT, assert_near, relatives, settings_with
from ui.operations import OPERATIONS, POSITIONAL

A, B = relatives(2, 4, 6)


@pytest.fixture
def inputs(save):
    return save({"w": A, "only_a": A[0]}), save({"w": B})


def test_merge_with_a_printed_preset_and_reports(cli, inputs, tmp_path):
    (tmp_path / "c.toml").write_text(cli("presets", "selective_mean").stdout)
    reports = [
        part for suffix in ("json", "md", "html") for part in ("--report", tmp_path / f"r.{suffix}")
    ]
    weights = ["--weight", 0.7, "--weight", 0.3]
    done = cli(
        "merge", *inputs, "-o", tmp_path / "m", "--config", tmp_path / "c.toml", *weights, *reports
    )
    expected = reference.blend_tensor([A, B], settings_with("selective_mean"), [7, 3])
    assert_near(load_file(tmp_path / "m.safetensors")["w"], expected)
    assert "80.0% of its parameters blended" in done.stdout
    assert "Warning: 1 tensor kept unblended" in done.stderr
    assert json.loads((tmp_path / "r.json").read_text())["blended_share"] == 0.8
    assert "| only_a | 6 | copied from A | missing from B |" in (tmp_path / "r.md").read_text()
    record = json.loads(cli("inspect", tmp_path / "m.safetensors", "--json").stdout)["record"]
    assert record["options"]["weight"] == [0.7, 0.3]
    assert "options.method" in cli("inspect", tmp_path / "m.safetensors").stdout


def test_a_report_never_replaces_the_configuration(cli, inputs, tmp_path):
    (config := tmp_path / "c.json").write_text(settings_with().model_dump_json())
    with pytest.raises(StudioError, match="is an input"):
        cli(
            "merge",
            *inputs,
            "-o",
            tmp_path / "m",
            "--config",
            config,
            "--report",
            config,
            "--overwrite",
        )


def test_names_that_the_console_or_the_shell_cannot_express(inputs, tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "HOME": str(tmp_path)}
    command = [COMMAND, "merge", *inputs, "-o", "~模型", "--report=~/r.md"]
    subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, check=True)
    assert {"~模型.safetensors", "r.md"} <= {path.name for path in tmp_path.iterdir()}


def test_lora_options(cli, save, inputs, tmp_path):
    paths = [save(lora({"x": pair(seed=seed)})) for seed in range(2)]
    (tmp_path / "grid.toml").write_text("power_alpha = [1]\ndiversity_beta = [0]")
    options = ["--sweep-grid", tmp_path / "grid.toml", "--report", tmp_path / "r.json"]
    assert "Fidelity: " in cli("merge", *paths, "-o", tmp_path / "m", *options).stdout
    assert len(json.loads((tmp_path / "r.json").read_text())["lora"]["sweep"]) == 24
    assert "2 in 1 layer" in cli("inspect", tmp_path / "m.safetensors").stdout
    with pytest.raises(StudioError, match="--names is for LoRAs"):
        cli("merge", *inputs, "-o", tmp_path / "n", "--names", "kohya")


def test_coalesce(cli, save, tmp_path):
    path = save({"emb_params": A[[0, 0, 1, 2]]})
    done = cli(
        "coalesce", path, "-o", tmp_path / "m", "--window", 0.5, "--report", tmp_path / "r.md"
    )
    assert "Rows in: A 4. Rows out: 3." in done.stdout
    assert "| 0 | blended | 0-1 |" in (tmp_path / "r.md").read_text()
    assert "3x6" in cli("inspect", tmp_path / "m.safetensors").stdout


def test_a_dry_run_writes_nothing_and_predicts_the_size(cli, inputs, tmp_path):
    arguments = ["merge", *inputs, "-o", tmp_path / "new/m"]
    assert "Would write" in cli(*arguments, "--dry-run", "--report", tmp_path / "r.json").stdout
    assert not (tmp_path / "new").exists()
    cli(*arguments)
    predicted = json.loads((tmp_path / "r.json").read_text())["output_bytes"]
    assert predicted == (tmp_path / "new/m.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("name", "cause"), [("r.pdf", "must end in"), ("old.md", "exists already")]
)
def test_a_bad_report_name_is_refused_before_merging(cli, inputs, tmp_path, name, cause):
    (tmp_path / "old.md").touch()
    with pytest.raises(StudioError, match=cause):
        cli("merge", *inputs, "-o", tmp_path / "m", "--report", tmp_path / name)
    assert not (tmp_path / "m.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["a", "b", "--preset", "nope"], 1, "no such file"),
        (
            ["A", "B", "--preset", "nope"],
            1,
            "no dense preset named 'nope'. Choose one of: balanced_mean",
        ),
        (["A"], 2, "2 to 8 inputs, not 1"),
        (["A", "B", "--weight", "1"], 2, "one weight for each of the 2 inputs"),
        (["A", "B", "--weight", "1", "--weight", "-1"], 2, "use --method add-difference"),
        (["A", "B", "--mismatch", "pad"], 2, "pad"),
    ],
)
def test_exit_status_and_one_message(inputs, tmp_path, arguments, status, message):
    arguments = [dict(zip("AB", inputs, strict=True)).get(part, part) for part in arguments]
    done = subprocess.run(
        [COMMAND, "merge", *arguments, "-o", tmp_path / "m"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("extra", "allowed"), [(["--dry-run"], set()), ([], {"numba"})])
def test_heavy_libraries_are_imported_only_where_needed(inputs, tmp_path, extra, allowed):
    command = [
        sys.executable,
        "-X",
        "importtime",
        COMMAND,
        "merge",
        *inputs,
        "-o",
        tmp_path / "m",
        *extra,
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"\| +(torch|gradio|numba)$", log, re.MULTILINE)) == allowed


def test_the_manual_covers_every_preset_and_option(cli):
    manual, listing = cli("docs").stdout, cli("presets").stdout
    assert "there is no report" in cli("docs").stderr
    assert all(
        name in manual and name in listing for menu in get_args(Menu) for name in load_menu(menu)
    )
    fields = {name for job in OPERATIONS.values() for name in job.request_type.option_fields()}
    for name in fields - {*POSITIONAL, "output"}:
        assert re.search(f"--(no-)?{name.replace('_', '-')}", manual), name


def test_requirements_pin_exactly_the_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    pins = dict(
        re.findall(r"^([\w-]+)==(.+)$", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    )
    assert pins.keys() == ranges.keys()
    assert all(version in ranges[name] for name, version in pins.items())
