"""Damaging values and bytes."""

import codecs
import json
import math

import numpy as np

ODD_NUMBERS = [
    *(0, 1, -1, 2, 3, 8, 4097, 2**31, 2**32, 2**62, 2**63, 2**64, 10**400),
    *(0.0, -0.0, 0.5, 1.0, 1e-320, 1e38, 1e308, -1e308, math.inf, math.nan),
]
ODD_TEXTS = [
    *("", " ", ".", "..", "/", "../a", "a\\b", "C:\\a", "\0", "\n", "\x1b[2J", "é", "模型"),
    *("\ud800", "\ufeff", "1", "nan", "None", "true", "{}", "[", "(", "*", "#", "x" * 5000),
]
_SYNTAX = b'0159-+.,:"{}[] \\\n\r\t=#eEu\0\x80\xff'


def odd_value(random):
    nested = json.loads("[" * 250 + "]" * 250)
    others = [None, True, False, [], {}, [[]], [0], ["a"], {"": None}, {"a": {"b": 1}}, nested]
    return random.choice(random.choice([ODD_NUMBERS, ODD_TEXTS, others]))


def damage(random, value):
    """A copy of a JSON value with one part replaced, removed, renamed or added."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.05:
        return odd_value(random)
    is_table, value = isinstance(value, dict), value.copy()
    key = random.choice(list(value) if is_table else range(len(value)))
    match random.randrange(10):
        case 0:
            del value[key]
        case 1 if is_table:
            value[random.choice(ODD_TEXTS)] = value.pop(key)
        case 2 if is_table:
            value[random.choice(ODD_TEXTS)] = odd_value(random)
        case 1 | 2:
            value.insert(key, random.choice([value[key], odd_value(random)]))
        case _:
            value[key] = damage(random, value[key])
    return value


def damage_bytes(random, data):
    start = random.randrange(len(data) + 1)
    stop = start + random.choice([0, 1, 1, 1, 2, 10, len(data)])
    copied = data[random.randrange(len(data) + 1) :][: random.randrange(60)]
    new = random.choice([b"", bytes([random.choice(_SYNTAX)]), random.randbytes(1), copied])
    return data[:start] + new + data[stop:]


def damaged_json(random, value):
    """As bytes. Some come out whole."""
    for _ in range(random.choice([0, 1, 1, 1, 2, 4])):
        value = damage(random, value)
    text = json.dumps(value, ensure_ascii=random.random() < 0.5).encode(errors="surrogatepass")
    return damage_bytes(random, text) if random.random() < 0.2 else text


def as_editors_save(random, text):
    text = text.replace("\n", random.choice(["\n", "\r\n"]))
    marks = {"utf-16-le": codecs.BOM_UTF16_LE, "utf-16-be": codecs.BOM_UTF16_BE}
    encoding = random.choice(["utf-8", "utf-8-sig", *marks])
    return marks.get(encoding, b"") + text.encode(encoding)


def framed(header, data=b""):
    return len(header).to_bytes(8, "little") + header + data


def write_tensors(path, arrays, metadata=None):
    """Unlike the library, this takes any name."""
    table, position = {"__metadata__": metadata or {}}, 0
    for name, array in arrays.items():
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}".replace("B8", "BOOL")
        offsets = [position, position := position + array.nbytes]
        table[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    path.parent.mkdir(exist_ok=True)
    data = b"".join(array.tobytes() for array in arrays.values())
    path.write_bytes(framed(json.dumps(table).encode(), data))
    return path


def values(*shape):
    return np.cos(np.arange(math.prod(shape), dtype=np.float32)).reshape(shape)
