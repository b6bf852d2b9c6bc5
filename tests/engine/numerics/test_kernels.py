"""The CPU kernels' conversions and sorting, exhaustively."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from engine.methods.cwb.consensus import SCALED
from engine.numerics.accelerated import as_tensor
from engine.numerics.arrays import BF16, F16, F32, decode
from engine.numerics.cpu import CpuRows
from engine.numerics.formulas import MIX
from tests.support import ROOT


def convert(values, dtype, scale=1.0):
    out = np.empty((1, len(values)), dtype)
    CpuRows([values.reshape(1, -1)], out).run(MIX, np.full((1, 1), scale), store=True)
    return as_tensor(out[0])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_conversions_agree_with_torch(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    exact = as_tensor(every)
    assert_same(convert(every, F32), exact.float())
    assert_same(torch.from_numpy(decode(every)), exact.float())
    assert_same(convert(every, dtype, 1.5), (exact.float() * 1.5).to(exact.dtype))
    ties = (exact.float()[1:] + exact.float()[:-1]) / 2
    anything = np.random.default_rng(0).integers(1 << 32, size=200_003, dtype=np.uint32).view(F32)
    for values in (ties.numpy(), anything):
        assert_same(convert(values, dtype), torch.from_numpy(values).to(exact.dtype))


def test_conversions_on_a_processor_without_f16c():
    test = f"{__file__}::test_conversions_agree_with_torch"
    generic = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test],
        env=generic,
        cwd=ROOT,
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize("count", range(2, 9))
def test_the_median_network_orders_every_input(count):
    # A network that orders all sequences of zeros and ones orders everything.
    columns = np.array(list(itertools.product([0, 1], repeat=count)), F32).T.copy()
    out = np.empty((1, 2**count), F32)
    CpuRows(list(columns[:, None]), out).run(SCALED["median"], np.ones((1, count)), store=True)
    np.testing.assert_array_equal(out[0], np.median(columns, axis=0))


@pytest.mark.parametrize("length", [1, 15, 17])
def test_nothing_is_written_past_the_result(length):
    memory = np.full((1, 64), 7, BF16)
    CpuRows([np.zeros((1, length), BF16)], memory[:, :length]).run(MIX, np.ones((1, 1)), store=True)
    assert memory[0].tolist() == [0] * length + [7] * (64 - length)
