"""Small inputs that would take gigabytes, and files and paths as other systems write them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.files.header import read_header
from engine.files.model import open_model
from engine.files.texts import TooManyValuesError, parse_json
from engine.operations.filters import Pattern
from tests.fuzz.mutation import framed, values, write_tensors
from tests.fuzz.support import attempt, inspect_fully
from tests.served import COMMAND


@pytest.mark.parametrize(
    "text", ["a{9999999}", "(a{9999}){999}", "(" * 22 + "a" + ")+" * 22, "(?R)", "(?x)a{9 999 999}"]
)
def test_a_pattern_that_would_fill_memory_is_refused(text):
    with pytest.raises(StudioError, match="Simplify it"):
        Pattern("exclude", text, glob=False)


def test_long_plain_patterns_are_taken():
    text = "|".join(rf"(blocks[.(]{n}\.\d{{2}})+" for n in range(300))
    assert Pattern("exclude", text, glob=False).matches("blocks.299.10")


def test_values_are_counted_outside_strings():
    assert parse_json(json.dumps(['\\",[{' * 9, 1, 2]), 3)
    with pytest.raises(TooManyValuesError):
        parse_json(json.dumps(["\\", 1, 2, 3]), 3)


def test_a_header_of_too_many_values_is_not_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.files.header._MOST_VALUES", 1000)
    (tmp_path / "m").write_bytes(framed(b'{"a":[' + b"[]," * 1000 + b"[]]}"))
    with pytest.raises(StudioError, match="limit is 200,000 tensors"):
        read_header(tmp_path / "m")


def test_an_alpha_beyond_fp32_is_refused(tmp_path):
    halves = {"a.lora_A.weight": values(2, 3), "a.lora_B.weight": values(3, 2)}
    path = write_tensors(tmp_path / "m.safetensors", halves, {"lora_alpha": "1e308"})
    with pytest.raises(StudioError, match="strength cannot be read"):
        inspect_fully(path)


def test_names_with_spaces_accents_and_capitals(tmp_path):
    folder = tmp_path / "Mes Modèles [v2]"
    shard = write_tensors(folder / "Poids É.SAFETENSORS", {"w": values(2, 3)})
    assert open_model(folder).headers[0].path == shard
    index = folder / "Model.Safetensors.Index.JSON"
    index.write_text(json.dumps({"weight_map": {"w": shard.name}}))
    (folder / "CONFIG.JSON").write_text("{}")
    result = attempt("merge", index, shard, output=f"{tmp_path}/Sortie é/", run=True)
    assert {path.name for path in result.iterdir()} == {"Model.safetensors", "CONFIG.JSON"}


@pytest.mark.parametrize("name", ["..\\m.safetensors", "C:m.safetensors", "a/m.safetensors", "."])
def test_an_index_names_no_other_folder_on_any_system(tmp_path, name):
    (tmp_path / "i.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(StudioError, match="lie beside it"):
        open_model(tmp_path / "i.json")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf_8_gives_a_result_that_loads(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    write_tensors(path, {"w": values(2, 3)}, {"modelspec.title": "A"})
    inspect_fully(path)
    assert load_file(attempt("merge", path, path, output=tmp_path / "m", run=True))


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
def test_standard_output_on_a_full_disk_is_one_message():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [COMMAND, "presets"], stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert b"No space left" in line
