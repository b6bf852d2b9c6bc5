"""The private APIs that we rely on. After an upgrade, a failure here names the file to adapt."""

import asyncio
import inspect
import operator

import diffusers
import gradio as gr
import numba
import numpy as np
import pytest
import torch
from gradio import processing_utils
from huey.consumer import Consumer
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.np import numpy_support

from engine.jobs.deployment import Deployment
from engine.numerics.jit import compile_kernel
from ui.web.guards import guards


def parameters_of(owner, name):
    return list(inspect.signature(getattr(owner, name)).parameters)


def test_gradio_downloads_through_the_function_that_ui_web_guards_replaces(hub, monkeypatch):
    name = "async_ssrf_protected_download"
    monkeypatch.setattr(processing_utils, name, getattr(processing_utils, name))  # to restore it
    guards(Deployment.load())
    with pytest.raises(gr.Error, match="Addresses are not fetched"):
        asyncio.run(gr.File().async_move_resource_to_block_cache(f"{hub.url}/a.safetensors"))


def test_gradio_takes_the_option_that_ui_web_server_passes():
    assert "_frontend" in parameters_of(gr.Blocks, "launch")


def test_gradio_marks_the_events_of_components_as_ui_web_page_expects():
    with gr.Blocks():
        click = gr.Button().click
        assert hasattr(click, "has_trigger")
        assert not hasattr(click(lambda: None).then, "has_trigger")


def test_diffusers_calls_what_editanything_runtime_pipeline_overrides():
    stock = diffusers.LTX2InContextPipeline
    assert isinstance(stock._execution_device, property)
    assert "self._execution_device" in inspect.getsource(stock.__call__)
    assert "self._encode_reference_conditions(" in inspect.getsource(stock.prepare_latents)
    given = parameters_of(stock, "_encode_reference_conditions")
    assert {"reference_conditions", "height", "frame_rate"} <= set(given)


def test_diffusers_packs_latents_as_editanything_runtime_pipeline_expects():
    latent = torch.arange(120.0).view(1, 2, 3, 4, 5)
    tokens = diffusers.LTX2InContextPipeline._pack_latents(latent)
    assert torch.equal(tokens, latent.flatten(2).transpose(1, 2))


def test_diffusers_normalises_latents_as_editanything_runtime_autoencoder_expects():
    latent = torch.full((1, 2, 1, 1, 1), 9.0)
    mean, deviation = torch.tensor([1.0, 3.0]), torch.tensor([2.0, 3.0])
    normalised = diffusers.LTX2InContextPipeline._normalize_latents(latent, mean, deviation)
    assert normalised.flatten().tolist() == [4, 2]


@pytest.mark.parametrize(
    ("name", "leading"),
    [
        ("alloca_once", "builder ty size name zfill"),
        ("alloca_once_value", "builder value"),
        ("for_range_slice", "builder start stop step"),
        ("get_item_pointer", "context builder aryty ary inds"),
        ("get_or_insert_function", "module fnty name"),
        ("raw_memcpy", "builder dst src count itemsize"),
    ],
)
def test_numba_has_the_code_generators_that_engine_numerics_calls(name, leading):
    assert parameters_of(cgutils, name)[: len(leading.split())] == leading.split()


def test_numba_describes_types_and_the_processor_as_engine_numerics_span_expects():
    context = cpu_target.target_context
    assert numpy_support.as_dtype(numba.uint16) == np.uint16
    assert parameters_of(context, "make_array") == ["typ"]
    assert parameters_of(context, "get_dummy_value") == []
    features = context.codegen().magic_tuple()[2].split(",")
    assert set(map(operator.itemgetter(0), filter(None, features))) <= {"+", "-"}


def double(x):
    return 2 * x


def test_numba_caches_a_kernel_where_engine_numerics_jit_tells_it_to(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.numerics.jit._CACHE_FOLDER", str(tmp_path))
    assert compile_kernel(double, (numba.int64,))(4) == 8
    assert list(tmp_path.rglob("*double*.nbi"))


def test_huey_takes_over_signals_in_the_method_that_engine_jobs_worker_overrides():
    start = inspect.getsource(Consumer.start)
    assert "self._set_signal_handlers()" in start
    assert "signal.signal" not in start
