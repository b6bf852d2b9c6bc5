"""Settings, sweep grids, shard indexes and PEFT's settings, damaged or as editors save them."""

import json

import pytest

from engine.files.model import open_model
from engine.lora.adapter import read_adapter
from engine.methods.cwb.grid import SweepGrid
from engine.operations.configuration import format_config, load_config, load_grid
from tests.fuzz.mutation import (
    as_editors_save,
    damage,
    damage_bytes,
    damaged_json,
    values,
    write_tensors,
)
from tests.fuzz.support import attempt, inspect_fully
from tests.support import settings_with

GRID = {"power_alpha": [1, 2], "consensus_type": ["mean"], "soft_comfort_bandpass": [True]}
INDEX = {"metadata": {"total_size": 48}, "weight_map": {x: f"É {x}.safetensors" for x in "vw"}}
PEFT = {"lora_alpha": 4, "r": 2, "use_rslora": False, "bias": "none", "alpha_pattern": {"a.+": 6}}
PATTERN_PARTS = [
    *("a", ".", "(", ")", "(?:", "(?i)", "(?R)", "(?<=", "[", "]", "|", "*", "+", "?", "\\", "\\1"),
    *("{2}", "{9999}", "{99999999999}", "{e}", "(?V1)", "(?a)", "(?L)", "\\p{L}", "(" * 400),
]


def as_toml(table):
    return "\n".join(f"{json.dumps(key)} = {json.dumps(value)}" for key, value in table.items())


def write_table(random, path, table):
    """Returns whether it is whole."""
    is_toml = path.suffix.lower() == ".toml"
    if whole := random.random() < 0.15:
        data = as_editors_save(random, as_toml(table) if is_toml else json.dumps(table, indent=1))
    elif is_toml and isinstance(damaged := damage(random, table), dict):
        data = as_editors_save(random, as_toml(damaged))
        data = damage_bytes(random, data) if random.random() < 0.3 else data
    else:
        data = damaged_json(random, table)
    path.write_bytes(data)
    return whole


@pytest.fixture
def settings_case(tmp_path):
    def case(random):
        path = tmp_path / random.choice(["s.json", "s.toml", "S.JSON", "S.Toml"])
        load, given = random.choice(
            [(load_config, settings_with()), (load_grid, SweepGrid(**GRID))]
        )
        whole = write_table(random, path, given.model_dump(mode="json"))
        yield whole
        found = load(path)["config"] if load is load_config else load(path)
        assert found == given or not whole
        if load is load_config:
            (tmp_path / "again.toml").write_text(format_config(found))
            assert load(tmp_path / "again.toml")["config"] == found

    return case


@pytest.fixture
def index_case(tmp_path):
    folder = tmp_path / "Mes Modèles"
    for name, shard in INDEX["weight_map"].items():
        write_tensors(folder / shard, {name: values(2, 3)})

    def case(random):
        index = folder / "model.safetensors.index.json"
        write_table(random, folder / "config.json", {"dtype": "float32", "width": 3})
        yield (whole := write_table(random, index, INDEX))
        assert inspect_fully(random.choice([folder, index])).tensors == 2 or not whole
        attempt("merge", folder, index, output=f"{tmp_path}/merged/", save_dtype="fp16")

    return case


@pytest.fixture
def adapter_case(tmp_path):
    folder, halves = tmp_path / "adapter", {"A": values(2, 3), "B": values(4, 2)}
    tensors = {f"base_model.model.a.proj.lora_{x}.weight": half for x, half in halves.items()}
    write_tensors(folder / "adapter_model.safetensors", tensors)

    def case(random):
        table = PEFT
        if random.random() < 0.4:
            pattern = "".join(random.choices(PATTERN_PARTS, k=random.randint(1, 6)))
            table = PEFT | {"alpha_pattern": {pattern: 1}}
        whole = write_table(random, folder / "adapter_config.json", table) and table is PEFT
        yield whole
        [entry] = read_adapter(open_model(folder)).entries
        assert entry.patches["pair"].scale == 3 or not whole
        attempt("merge", folder, folder, output=f"{tmp_path}/adapted/")

    return case


def test_configurations(fuzz, settings_case, index_case, adapter_case):
    def case(random):
        """Each kind writes its files, says whether they are whole, and then reads them."""
        steps = random.choice([settings_case, index_case, adapter_case])(random)
        whole = next(steps)
        try:
            next(steps, None)
        except Exception as error:
            if whole:
                raise AssertionError("a whole file was refused") from error
            raise

    fuzz(case, 600)
