"""Reading headers, with the safetensors library as the oracle."""

import contextlib
import json
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.torch import save

from engine.errors import StudioError
from engine.files.header import read_header

GOOD = save({"a": torch.ones(2, 3), "b": torch.arange(3), "c": torch.ones(0)}, {"k": "v"})


def with_header(table):
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text


def entry(**changes):
    return {"dtype": "F32", "shape": [0], "data_offsets": [0, 0], **changes}


BAD_FILES = {
    "is empty": b"",
    "truncated: it has 4 ": GOOD[:4],
    "truncated: it has 8 ": GOOD[:8],
    "truncated: it has 30 ": GOOD[:30],
    f"truncated: .* of at least {len(GOOD)}": GOOD[:-1],
    "1 bytes follow": GOOD + b"\0",
    "GGUF": b"GGUF\x03\0\0\0" + bytes(100),
    "GGUF file": b"GGUF\x03\0\0\0{" + bytes(100),
    "pickle": pickle.dumps({"state_dict": {}}),
    "PyTorch pickle": b"PK\x03\x04" + bytes(100),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "web page": b"<!DOCTYPE html><title>Sign in</title>",
    "not a safetensors file": bytes(100),
    "limit is 100 MB": (1 << 40).to_bytes(8, "little") + b"{}",
    "limit is 200,000": with_header({str(i): 0 for i in range(200_001)}),
    "not JSON": with_header({"\ud800": entry()}),
    "unknown dtype": with_header({"a": entry(dtype="F7")}),
    "invalid": with_header({"a": entry(shape=[-1])}),
    "do not fit": with_header({"a": entry(shape=[1 << 62, 4])}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_are_refused_by_cause(tmp_path, cause):
    (tmp_path / "bad.safetensors").write_bytes(BAD_FILES[cause])
    with pytest.raises(StudioError, match=f"bad.safetensors: .*{cause}"):
        read_header(tmp_path / "bad.safetensors")


@pytest.mark.parametrize("length", [ord("<"), 0x0280])
def test_a_header_length_that_looks_like_another_format(tmp_path, length):
    (tmp_path / "m").write_bytes(length.to_bytes(8, "little") + b"{}".ljust(length))
    assert read_header(tmp_path / "m").tensors == []


@settings(max_examples=400)
@given(place=st.integers(0, len(GOOD) - 49), byte=st.sampled_from(b'0139-.,:"{}[] eFI\0\xff'))
def test_a_changed_byte_is_judged_as_the_library_judges_it(tmp_path, place, byte):
    data = GOOD[:place] + bytes([byte]) + GOOD[place + 1 :]
    (tmp_path / "m").write_bytes(data)
    ours = theirs = None
    with contextlib.suppress(StudioError):
        tensors = read_header(tmp_path / "m").tensors
        ours = {t.name: (t.dtype, list(t.shape), data[t.offset :][: t.size_bytes]) for t in tensors}
    with contextlib.suppress(SafetensorError):
        theirs = {name: (t["dtype"], t["shape"], t["data"]) for name, t in deserialize(data)}
    assert ours == theirs
