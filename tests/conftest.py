from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from engine.execution.devices import cpu_processor, torch_processor
from engine.execution.executor import execute
from engine.operations.bake.plan import plan_bake
from engine.operations.bake.request import BakeRequest
from engine.operations.coalesce.plan import plan_coalesce
from engine.operations.coalesce.request import CoalesceRequest
from engine.operations.merge.document import describe_merge
from engine.operations.merge.planner import plan_merge
from engine.operations.merge.report import Report
from engine.operations.merge.request import MergeRequest
from engine.reports.render import to_markdown
from tests.mock_hub import MockHub
from ui.cli.main import app

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@dataclass
class Merged:
    path: Path
    report: Report

    def __getitem__(self, name):
        return self.tensors[name]

    @property
    def tensors(self):
        return load_file(self.path)

    @property
    def warnings(self):
        return " ".join(self.report.warnings)

    @property
    def markdown(self):
        return to_markdown(describe_merge(self.report))

    def reason(self, name):
        [entry] = (tensor for tensor in self.report.tensors if tensor.name == name)
        return f"{entry.action}: {entry.reason}"


@pytest.fixture
def save(tmp_path):
    """Write tensors with the safetensors library."""
    numbers = count()

    def write(tensors, name=None, metadata=None):
        path = tmp_path / (name or f"in{next(numbers)}.safetensors")
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(
            {key: value.contiguous().clone() for key, value in tensors.items()}, path, metadata
        )
        return path

    return write


@pytest.fixture
def plan(save, tmp_path):
    """Plan a merge of paths, or of dictionaries of tensors."""
    numbers = count()

    def make(*inputs, output=None, coalescing=False, **options):
        paths = [save(item) if isinstance(item, dict) else item for item in inputs]
        output = str(output or tmp_path / f"out{next(numbers)}")
        if coalescing:
            return plan_coalesce(CoalesceRequest(inputs=paths, output=output, **options))
        return plan_merge(MergeRequest(inputs=paths, output=output, **options))

    return make


@pytest.fixture
def merge(plan):
    def run(*inputs, processor=None, tile_bytes=None, **options):
        planned, processor = plan(*inputs, **options), processor or cpu_processor()
        processor = replace(processor, tile_bytes=tile_bytes or processor.tile_bytes)
        return Merged(planned.destination.path, execute(planned, processor=processor))

    return run


@pytest.fixture
def bake(save, tmp_path):
    numbers = count()

    def run(*inputs, output=None, **options):
        paths = [save(item) if isinstance(item, dict) else item for item in inputs]
        output = str(output or tmp_path / f"baked{next(numbers)}")
        planned = plan_bake(BakeRequest(inputs=paths, output=output, **options))
        return Merged(planned.destination.path, execute(planned))

    return run


@pytest.fixture
def coalesce(merge):
    return partial(merge, coalescing=True)


@pytest.fixture(params=["numba", "torch"])
def processor(request):
    """Each back end. The torch one runs on CUDA where there is a card."""
    import torch

    if request.param == "numba":
        return cpu_processor()
    return torch_processor("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def cli():
    """Run the command in this process. Refusals are raised, as `main` would receive them."""
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny LTX-2.3, both builds for it, a guide of 64x32x9 and a reference."""
    from tests.ltx import moving_pattern, random_checkpoint, random_pipeline, write_guide

    folder = tmp_path_factory.mktemp("ltx")
    random_pipeline().save_pretrained(folder / "model")
    for name, continuation in (("first", False), ("continuation", True)):
        save_file(random_checkpoint(continuation=continuation), folder / f"{name}.safetensors")
    Image.fromarray(moving_pattern(1, 33, 100)[0]).save(folder / "reference.png")
    return SimpleNamespace(
        model=folder / "model",
        first=folder / "first.safetensors",
        continuation=folder / "continuation.safetensors",
        guide=write_guide(folder / "guide.mp4", 9, 64, 32),
        reference=folder / "reference.png",
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, which this process and its children use with an empty cache."""
    from huggingface_hub import constants

    with MockHub() as mock:
        monkeypatch.setattr(constants, "ENDPOINT", mock.url)
        template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_ENDPOINT", mock.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        yield mock
