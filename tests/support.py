"""Building inputs and comparing results."""

import json
import os
import shutil
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from engine.methods.cwb.settings import Settings, find_preset

ROOT = Path(__file__).parents[1]
# Other people's files, which cannot be part of this repository.
_SAMPLES = Path(os.environ.get("CONSENSUS_TEST_SAMPLES", ROOT.parent / "shared" / "samples"))


def sample(relative):
    if not (_SAMPLES / relative).exists():
        pytest.skip("needs the folder of third-party samples (CONSENSUS_TEST_SAMPLES)")
    return _SAMPLES / relative


def program(name):
    """CI must have it, and elsewhere the tests that need it are skipped."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name} on the PATH")
    return path


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def key_list(name):
    return json.loads(sample(f"keys/{name}.json").read_text())


def golden_cases(kind):
    cases = json.loads((ROOT / "tests/data/cwb.json").read_text())
    return [pytest.param(case, id=case["name"]) for case in cases if case["kind"] == kind]


@cache
def golden_tensors():
    return load_file(ROOT / "tests/data/cwb.safetensors")


def settings_with(preset=None, menu="dense", **changes):
    return Settings(**{**find_preset(menu, preset)[1].model_dump(), **changes})


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def relatives(count, *shape, seed=0, dtype=torch.float32, spread=0.5):
    """Tensors that share a base, as fine-tunes do."""
    base = noise(*shape, seed=seed)
    return [(base + spread * noise(*shape, seed=seed + 1 + i)).to(dtype) for i in range(count)]


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def assert_near(actual, expected, tolerance=2e-5):
    """Compare in relative norm."""
    actual, expected = (torch.as_tensor(x).detach().double().numpy() for x in (actual, expected))
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected) + 1e-30
