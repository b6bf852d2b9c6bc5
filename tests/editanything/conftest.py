from itertools import count

import pytest
import torch

from editanything.plan import plan_edit
from editanything.request import EditRequest
from editanything.runtime.editor import Editor
from engine.progress import unwatched


@pytest.fixture
def edit_plan(tiny, tmp_path):
    numbers = count()

    def make(**options):
        inputs = {"guide": tiny.guide, "reference": tiny.reference, "lora": tiny.continuation}
        fields = {"prompt": "Add a cat", "output": str(tmp_path / f"edit{next(numbers)}")}
        fields |= {**inputs, "model": tiny.model, "device": "cpu", **options}
        return plan_edit(EditRequest(**fields).completed())

    return make


@pytest.fixture(scope="session")
def editor():
    return Editor()


@pytest.fixture
def generate(edit_plan, editor):
    """The latent after two steps."""

    @torch.inference_mode()
    def run(editor=editor, **options):
        return editor.generate(edit_plan(**{"steps": 2, **options}), unwatched)

    return run
