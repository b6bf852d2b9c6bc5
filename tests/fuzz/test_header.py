"""Headers are judged as the safetensors library judges them."""

import json
import math

from safetensors import SafetensorError, deserialize

from engine.errors import StudioError
from engine.files.header import DTYPE_BITS, read_header
from tests.fuzz.mutation import ODD_NUMBERS, damage_bytes, damaged_json, framed
from tests.fuzz.support import attempt, inspect_fully

NAMES = ["w", "a.weight", "a.bias", "emb_params", "clip_l", "a.lora_A.weight", "é", ""]
FIELDS = {"dtype", "shape", "data_offsets"}


def make_file(random):
    table, position = {"__metadata__": {"format": "pt"}}, 0
    for name in random.sample(NAMES, random.randrange(4)):
        dtype = random.choice(["F32", "F16", random.choice(list(DTYPE_BITS))])
        shape = random.choices([0, 1, 2, 2, 4], k=random.choice([0, 1, 2, 2, 3, 4]))
        if 0 in shape:
            shape += random.choices(ODD_NUMBERS[:12], k=random.randrange(3))
            random.shuffle(shape)
        offsets = [position, position := position + math.prod(shape) * DTYPE_BITS[dtype] // 8]
        table[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    header = damaged_json(random, dict(random.sample(list(table.items()), len(table))))
    data = framed(header + b" " * random.randrange(3), random.randbytes(position))
    return damage_bytes(random, data) if random.random() < 0.15 else data


def read_by_library(data):
    try:
        return {name: (t["dtype"], t["shape"], t["data"]) for name, t in deserialize(data)}
    except SafetensorError:
        return None


def split_file(data):
    end = 8 + int.from_bytes(data[:8], "little")
    table = json.loads(data[8:end].decode(errors="replace"))
    return {"__metadata__": table.pop("__metadata__", None)}, table, data[end:]


def respelled(data):
    """Parsers may differ on `-0`, on repeated fields, and on what unknown fields may hold."""
    metadata, table, tensors = split_file(data)
    table = {name: {field: entry[field] for field in FIELDS} for name, entry in table.items()}
    return framed(json.dumps(metadata | table).encode(), tensors)


def is_usual(data):
    """The library also takes shapes that no loader can hold."""
    return all(
        set(entry) == FIELDS and math.prod(filter(None, entry["shape"])) < 2**63
        for entry in split_file(data)[1].values()
    )


def test_headers(fuzz, tmp_path):
    path = tmp_path / "m.safetensors"

    def case(random):
        path.write_bytes(data := make_file(random))
        theirs = read_by_library(data)
        try:
            tensors = read_header(path).tensors
        except StudioError:
            assert theirs is None or not is_usual(data), data
            raise
        ours = {t.name: (t.dtype, list(t.shape), data[t.offset :][: t.size_bytes]) for t in tensors}
        assert ours == (theirs or read_by_library(respelled(data))), data
        inspect_fully(path)
        attempt("merge", path, path, output=tmp_path / "out")

    fuzz(case, 1500)
