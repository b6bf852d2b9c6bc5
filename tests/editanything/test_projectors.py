import pytest
import torch
from safetensors.torch import load_file

from editanything.runtime.projectors import adaln_bias, mark_reference, pool, visual_tokens
from tests.support import ROOT

GOLDEN = load_file(ROOT / "tests/data/editanything.safetensors")
inputs = pytest.mark.parametrize("name", ["image", "clip", "small"])


def weights(group):
    found = {k: v for k, v in GOLDEN.items() if k.startswith(f"weights.{group}.")}
    return {key.split(".", 3)[3]: value for key, value in found.items()}


def assert_golden(actual, key):
    torch.testing.assert_close(actual, GOLDEN[f"output.{key}"], atol=1e-5, rtol=0)


@inputs
@pytest.mark.parametrize("width", [128, 256, 768])
def test_pooling(name, width):
    assert_golden(pool(GOLDEN[f"input.{name}"], width), f"pool{width}.{name}")


@inputs
@pytest.mark.parametrize("group", ["adaln128", "adaln256", "adaln768", "adaln128_linear"])
def test_adaln_projector(name, group):
    assert_golden(2 * adaln_bias(GOLDEN[f"input.{name}"], weights(group)), f"{group}.{name}")


@inputs
def test_visual_projector(name):
    assert_golden(visual_tokens(GOLDEN[f"input.{name}"], weights("visual")) / 4, f"visual.{name}")


def test_the_role_marks_a_copy_of_the_reference_alone():
    tokens, [row] = GOLDEN["input.role_tokens"].clone(), weights("role").values()
    assert_golden(mark_reference(tokens, slice(4, 6), row, 1.5), "role")
    assert_golden(mark_reference(tokens, slice(4, 6), torch.cat([-row, row, 3 * row]), 1.5), "role")
    assert torch.equal(tokens, GOLDEN["input.role_tokens"])
