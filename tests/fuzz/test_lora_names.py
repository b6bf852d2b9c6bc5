"""LoRAs with odd names, shapes and scales are inspected, merged by each method, and baked."""

from contextlib import suppress

import numpy as np
import pytest
from safetensors import deserialize

from engine.errors import StudioError
from tests.fuzz.mutation import ODD_NUMBERS, ODD_TEXTS, damaged_json, values, write_tensors
from tests.fuzz.support import attempt, inspect_fully

LAYERS = {
    "double_blocks.0.img_attn.qkv": (12, 4),
    "transformer_blocks.0.attn.to_q": (4, 4),
    "single_blocks.0.linear1": (28, 4),
    "final_layer.adaLN_modulation.1": (8, 4),
    "input_blocks.1.1.transformer_blocks.0.attn2.to_k": (4, 4),
    "blocks.0.cross_attn.q": (4, 4),
    "text_model.encoder.layers.0.self_attn.q_proj": (4, 4),
    "encoder.block.0.layer.0.SelfAttention.q": (4, 4),
    "layers.0.proj": (6, 4),
}
PREFIXES = [
    *("", "diffusion_model.", "transformer.", "unet.", "base_model.model.", "text_encoder."),
    *("lora_unet_", "lora_te_", "lora_te2_", "lycoris_"),
]
# In a shape, o is the layer's outputs, i its inputs, and r the rank.
FORMS = [
    {".lora_A.weight": "ri", ".lora_B.weight": "or"},
    {".lora_down.weight": "ri", ".lora_up.weight": "or", ".alpha": ""},
    {".lora.down.weight": "ri11", ".lora.up.weight": "or11", ".scale": ""},
    {".lora_A.default.weight": "ri", ".lora_B.default.weight": "or", ".lora_B.bias": "o"},
    {".lora_embedding_A": "ro", ".lora_embedding_B": "ir"},
    {".lora_A.weight": "ri", ".lora_B.weight": "or", ".dora_scale": "o1"},
    {".lora_down.weight": "ri11", ".lora_up.weight": "or11", ".lora_mid.weight": "rr11"},
    {".hada_w1_a": "or", ".hada_w1_b": "ri", ".hada_w2_a": "or", ".hada_w2_b": "ri", ".alpha": ""},
    {".lokr_w1": "11", ".lokr_w2_a": "or", ".lokr_w2_b": "ri"},
    {".diff": "oi", ".diff_b": "o"},
    {".w_norm": "o", ".b_norm": "o"},
]
SUFFIXES = [*(suffix for form in FORMS for suffix in form), ".oft_blocks", ".hada_t1", ".weight"]
FRAGMENTS = [*PREFIXES, *SUFFIXES, *ODD_TEXTS[:-1], "_", "00", "9" * 30, "٣", "_orig_mod."]
PEFT = {"lora_alpha": 4, "r": 2, "use_rslora": False, "alpha_pattern": {"proj": 2, "to_[qk]": 8}}


def make_layers(random, names):
    arrays, prefix = {}, random.choice(PREFIXES)
    for name in names:
        sizes = dict(zip("oir1", (*LAYERS[name], random.randint(1, 5), 1), strict=True))
        root = prefix + (name.replace(".", "_") if prefix.endswith("_") else name)
        for suffix, shape in random.choice([*FORMS, *FORMS[:2] * 5]).items():
            arrays[root + suffix] = values(*map(sizes.get, shape))
    return arrays


def damage_tensor(random, arrays):
    name = random.choice(list(arrays))
    array, cut = arrays[name], random.randrange(len(name) + 1)
    match random.randrange(7):
        case 0 if len(arrays) > 1:
            del arrays[name]
        case 1:
            arrays[name[:cut] + random.choice(FRAGMENTS) + name[cut:]] = arrays.pop(name)
        case 2:
            root = name.partition(".lora")[0] if ".lora" in name else name.rpartition(".")[0]
            arrays[root + random.choice(SUFFIXES)] = array
        case 3:
            arrays[name] = values(*random.choices([0, 1, 2, 3, 4, 12], k=random.randrange(5)))
        case 4:
            with np.errstate(all="ignore"):
                arrays[name] = array.astype(random.choice(["f2", "f8", "i8", "u1", "?"]))
        case 5:
            arrays[name] = np.full(array.shape, random.choice(ODD_NUMBERS[13:]))
        case _:  # a whole layer is renamed
            new = random.choice(["", name[:cut]]) + random.choice(FRAGMENTS)
            for key in [key for key in arrays if key.startswith(name[:cut])]:
                arrays[new + key[cut:]] = arrays.pop(key)


def make_lora(random, names, path):
    arrays, metadata = make_layers(random, names), {}
    for _ in range(random.choice([0, 0, 1, 1, 2, 4])):
        damage_tensor(random, arrays)
    if random.random() < 0.15:
        metadata["lora_alpha"] = str(random.choice([*ODD_NUMBERS, *ODD_TEXTS]))
    if random.random() < 0.2:
        table = {f"transformer.{key}": value for key, value in PEFT.items()}
        metadata["lora_adapter_metadata"] = damaged_json(random, table).decode(errors="replace")
    return write_tensors(path, arrays, metadata)


# Values near the end of their range overflow on the way to being refused.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_lora_names(fuzz, tmp_path):
    weights = {f"{name}.weight": values(*shape) for name, shape in LAYERS.items()}
    biases = {f"{name}.bias": values(shape[0]) for name, shape in LAYERS.items()}
    model = write_tensors(tmp_path / "model.safetensors", weights | biases)

    def case(random):
        names = random.sample(list(LAYERS), random.randint(1, 3))
        a, b = (make_lora(random, names, tmp_path / f"{x}.safetensors") for x in "ab")
        with suppress(StudioError):
            assert inspect_fully(a).tensors == len(deserialize(a.read_bytes()))
        shared = {"output": tmp_path / "out", "force": random.random() < 0.5}
        shared["run"] = random.random() < 0.3
        if method := random.choice(["components", "delta", "stack", None]):
            style = random.choice(["auto", "auto", "kohya", "diffusers", "peft"])
            rank = None if method == "components" else random.choice([None, 1, 3])
            shared["include_1d_diffs"] = random.random() < 0.5
            path = attempt("merge", a, b, method=method, names=style, rank=rank, **shared)
        else:
            path = attempt("bake", model, a, **shared)
        if shared["run"]:
            assert deserialize(next(path.glob("*.safetensors"), path).read_bytes())

    fuzz(case, 250)
