"""Running plans: progress, retries, failures and memory."""

import os
import tracemalloc
from dataclasses import replace

import pytest
import torch

from engine.errors import CancelledError, StudioError
from engine.execution.devices import cpu_processor, torch_processor
from engine.execution.executor import execute
from tests.support import assert_near, noise, relatives

MODELS = [{"big": big, "small": big[:4, :9], "bias": big[0]} for big in relatives(3, 64, 50)]


def test_the_same_inputs_give_the_same_bytes_on_any_number_of_threads(merge, save):
    paths = [save(model, metadata={"b": "1", "a": "2"}) for model in MODELS]
    results = [
        merge(*paths, tile_bytes=1000, processor=replace(cpu_processor(), max_threads=threads))
        for threads in (1, 8, 8)
    ]
    assert len({result.path.read_bytes() for result in results}) == 1


def test_reading_ahead_and_clearing_caches_change_no_tensor(merge):
    cleared = []
    processor = replace(cpu_processor(), empty_cache=lambda: cleared.append(1))
    eager = merge(*MODELS, lazy_load=False, force_clear_cache=True, processor=processor)
    torch.testing.assert_close(eager.tensors, merge(*MODELS).tensors, rtol=0, atol=0)
    assert len(cleared) == 3


def test_progress_ends_at_the_size_of_the_tensors(plan):
    seen = []
    execute(plan(*MODELS), seen.append)
    assert seen[-1].done == seen[-1].total == 4 * (64 * 50 + 4 * 9 + 50)


def failing_on(columns, error):
    processor = torch_processor("cpu")

    def backend(inputs, out):
        if out.shape[1] == columns:
            raise error
        return processor.backend(inputs, out)

    return replace(processor, backend=backend)


def test_running_out_of_memory_retries_that_layer_alone_on_the_cpu(merge):
    merged, plain = (
        merge(*MODELS, processor=failing_on(9, torch.OutOfMemoryError())),
        merge(*MODELS),
    )
    assert merged.report.run.retried_on_cpu == ["small"]
    assert merged.report.rows == plain.report.rows
    assert torch.equal(merged["small"], plain["small"])
    assert_near(merged["big"], plain["big"])


def test_a_failure_leaves_the_earlier_output_and_nothing_else(merge, tmp_path):
    folder = tmp_path / "results"
    earlier = merge(*MODELS[:2], output=folder / "m").path.read_bytes()
    with pytest.raises(ZeroDivisionError):
        merge(
            *MODELS,
            output=folder / "m",
            overwrite=True,
            processor=failing_on(9, ZeroDivisionError()),
        )
    assert [path.read_bytes() for path in folder.iterdir()] == [earlier]


def test_cancelling_publishes_nothing(plan, tmp_path):
    def cancel(_):
        raise CancelledError

    with pytest.raises(CancelledError):
        execute(plan(*MODELS, output=tmp_path / "results/m"), cancel)
    assert not list((tmp_path / "results").iterdir())


@pytest.mark.parametrize("change", [lambda p: os.truncate(p, 500), lambda p: os.utime(p, (1, 1))])
def test_an_input_that_changes_is_an_error(plan, save, change):
    planned = plan(MODELS[0], victim := save(MODELS[1], "victim.safetensors"))
    change(victim)
    with pytest.raises(StudioError, match=r"victim.safetensors: changed while"):
        execute(planned)
    assert not planned.destination.path.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_cuda_without_a_card_is_refused(plan):
    with pytest.raises(StudioError, match="no CUDA device"):
        execute(plan(*MODELS, device="cuda"))


@pytest.mark.parametrize("shape", [(2048, 2048), (1, 1 << 22), (1 << 22,), (1 << 22, 1)])
def test_memory_does_not_follow_the_size_of_a_tensor(merge, save, shape):
    path, processor = save({"x.weight": noise(*shape)}), replace(cpu_processor(), max_threads=2)
    merge(*MODELS[:2])  # loads the kernels
    tracemalloc.start()
    try:
        merge(path, path, tile_bytes=1 << 17, processor=processor)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
