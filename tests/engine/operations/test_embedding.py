"""The layouts that embeddings come in, and vision boundaries."""

import json
import pickle
from argparse import Namespace

import pytest
import torch
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline
from safetensors.torch import load_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from engine.errors import StudioError
from tests import reference
from tests.support import assert_near, metadata_of, noise, relatives, sample, settings_with

KEY = "emb_params"
A, B, C = relatives(3, 3, 8)
DEFAULT = settings_with(menu="embedding")


def blend(*tensors):
    return reference.blend_tensor(tensors, DEFAULT)


@pytest.fixture
def pickled(tmp_path):
    def write(content, name="e.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return write


def a1111(vectors):
    return {
        "string_to_token": {"*": torch.tensor(265)},
        "string_to_param": {"*": vectors},
        "name": "x",
        "step": None,
    }


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("content", "key"),
    [
        (a1111(torch.nn.Parameter(A)), KEY),
        ({"<cat>": A.T.contiguous().T}, "<cat>"),
        (A, KEY),
        ({"v1.5": A[None]}, "v1.5"),
        ({KEY: A, "step": torch.tensor(500)}, KEY),
    ],
)
def test_pickles_pair_up_under_the_anchors_key(merge, pickled, content, key, zipped):
    merged = merge(pickled(content, _use_new_zipfile_serialization=zipped), {"dog": B})
    assert merged.tensors.keys() == {key}
    assert_near(merged[key].squeeze(0), blend(A, B))


def test_an_sdxl_pickle(merge, pickled):
    halves = {"clip_l": A.half(), "clip_g": noise(3, 12).half()}
    for content in (halves, a1111(halves)):
        torch.testing.assert_close(merge(pickled(content), halves).tensors, halves)


def test_a_vector_is_one_row(merge):
    assert_near(merge({"<a>": A[0]}, {KEY: B[:1]})["<a>"], blend(A[:1], B[:1])[0])
    assert_near(
        merge({"<a>": A[0]}, {KEY: B})["<a>"], [*blend(A[:1], B[:1]).tolist(), *B[1:].tolist()]
    )


def test_mismatch_modes_over_the_union(merge, plan):
    inputs = (
        {"clip_l": A, "clip_g": A, "<a>": A},
        {"clip_l": B, "<b>": B},
        {"clip_l": C, "clip_g": C},
    )
    skipped, zeroed = merge(*inputs), merge(*inputs, mismatch="zeros")
    for key, expected in {
        "clip_l": blend(A, B, C),
        "clip_g": blend(A, C),
        "<a>": A,
        "<b>": B,
    }.items():
        assert_near(skipped[key], expected)
    assert zeroed.reason("clip_g") == "blended: with zeros for B"
    config = settings_with(menu="embedding", power_alpha=0)
    zeroed = merge(*inputs, mismatch="zeros", config=config)
    for key, expected in {"clip_g": (A + C) / 3, "<a>": A / 3, "<b>": B}.items():
        assert_near(zeroed[key], expected)
    with pytest.raises(StudioError, match="clip_g is missing"):
        plan(*inputs, mismatch="error")


def test_the_advice_for_a_missing_half_works(merge):
    lone, pair = {"clip_l": A}, {"clip_l": B[:2], "clip_g": C[:2]}
    with pytest.raises(StudioError, match="--discard clip_g, or put one with both first and use"):
        merge(lone, pair, mismatch="zeros")
    assert merge(lone, pair, discard=["clip_g"]).tensors.keys() == {"clip_l"}
    assert merge(pair, lone, mismatch="zeros")["clip_g"].shape == (3, 8)


@pytest.mark.parametrize("stray", [torch.tensor(0.5), torch.arange(3), torch.ones(2).byte()])
def test_tensors_without_rows_are_model_as_alone(merge, stray):
    plain, with_stray = {KEY: A}, {"<b>": B, "step": stray}
    torch.testing.assert_close(merge(with_stray, plain)["step"], stray)
    merged = merge(plain, with_stray)
    assert merged.tensors.keys() == {KEY}
    assert_near(merged[KEY], blend(A, B))


def test_patterns(merge):
    merged = merge(*({"<a>": x, "<b>": x, "<c>": x} for x in (A, B)), exclude=["a"], discard=["b"])
    assert merged.tensors.keys() == {"<a>", "<c>"}
    assert torch.equal(merged["<a>"], A)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"<b>": noise(3, 10)}, "<b> is 10 wide, but emb_params in in0.safetensors is 8"),
        ({"clip_l": B, "clip_g": noise(3, 12)}, r"nothing to blend: it holds .*clip_g \(12 wide\)"),
        ({"clip_l": B, "clip_g": B[:2]}, "clip_l has 3 rows and clip_g 2"),
        ({"layer.weight": B}, "is no embedding"),
        ({"x.lora_A.weight": B, "x.lora_B.weight": B.T}, "a LoRA"),
        ({KEY: torch.zeros(0, 8)}, r"emb_params \(F32, 0x8\), and no rows"),
        ({KEY: B.to(torch.float8_e4m3fn)}, r"\(F8_E4M3, 3x8\), and no rows"),
        ({KEY: noise(2, 3, 8)}, "a batch of 2"),
        ({KEY: torch.zeros(16_385, 8)}, "the limit is 16,384"),
    ],
)
@pytest.mark.parametrize("coalescing", [False, True])
def test_refusals(plan, second, cause, coalescing):
    with pytest.raises(StudioError, match=f"in1.safetensors: .*{cause}"):
        plan({KEY: A}, second, coalescing=coalescing)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_only_plain_embeddings_are_unpickled(plan, pickled, tmp_path):
    for content, cause in [
        (a1111(A) | {"args": Namespace()}, "more than tensors and plain values"),
        ({KEY: A, "x": Touches(tmp_path / "touched")}, "more than tensors and plain values"),
        ({"layer.weight": A}, "only embeddings are read"),
        ({"state_dict": {"w": A}}, "only embeddings are read"),
        ({KEY: torch.zeros(1).expand(10**6, 10**6)}, "only embeddings are read"),
    ]:
        with pytest.raises(StudioError, match=f"e.pt: .*{cause}"):
            plan({KEY: A}, pickled(content))
    assert not (tmp_path / "touched").exists()
    for damaged in (pickled(A).read_bytes()[:200], pickle.dumps([1], 2)[:3]):
        (tmp_path / "e.pt").write_bytes(damaged)
        with pytest.raises(StudioError, match=r"e\.pt: is a damaged"):
            plan({KEY: A}, tmp_path / "e.pt")


def test_a_protocol_that_cannot_be_loaded_is_not_called_code(plan, pickled):
    with pytest.raises(StudioError, match="in a form that cannot be loaded as weights"):
        plan({KEY: A}, pickled({KEY: B}, pickle_protocol=4))


def encoder(width):
    tokenizer = CLIPTokenizer(
        vocab={"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}, merges=[]
    )
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return CLIPTextModel(
        CLIPTextConfig(vocab_size=len(tokenizer), hidden_size=width, **small)
    ), tokenizer


def loaded_rows(model, tokenizer, token, count):
    tokens = [token, *(f"{token}_{i}" for i in range(1, count))]
    return model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(tokens)]


@pytest.mark.parametrize("first", range(3))
def test_the_real_embeddings_merge_and_load_in_diffusers(merge, first):
    names = [
        "ti_sd15_birb_style.bin",
        "ti_sd15_birb_style.safetensors",
        "ti_sd15_five_rows.safetensors",
    ]
    paths = [sample(f"files/{name}") for name in names[first:] + names[:first]]
    merged, (model, tokenizer) = merge(*paths), encoder(768)
    pipeline = StableDiffusionPipeline(
        None, model, tokenizer, None, None, None, None, requires_safety_checker=False
    )
    pipeline.load_textual_inversion(str(merged.path), token="<mix>")
    birb, five = (next(iter(load_file(sample(f"files/{name}")).values())) for name in names[1:])
    [expected] = reference.blend_embeddings([[birb[None]], [birb[None]], [five]], DEFAULT)
    assert_near(loaded_rows(model, tokenizer, "<mix>", 5), expected)


def test_the_real_embedding_with_a_repeated_row_coalesces(coalesce):
    path = sample("files/ti_sd15_five_rows.safetensors")
    assert "rows 0 and 4 with cosine 1.0000, needs --window 1" in coalesce(path).warnings
    assert coalesce(path, window=1)[KEY].shape == (4, 768)


def test_an_sdxl_pair_loads_in_diffusers(coalesce):
    widths = {"clip_l": 8, "clip_g": 12}
    inputs = [{key: relatives(2, 4, n)[i] for key, n in widths.items()} for i in range(2)]
    merged = coalesce(*inputs, target=3, threshold=-1, window=1)
    encoders = {key: encoder(width) for key, width in widths.items()}
    (first, one), (second, two) = encoders.values()
    pipeline = StableDiffusionXLPipeline(None, first, second, one, two, None, None)
    for key, (model, tokenizer) in encoders.items():
        pipeline.load_textual_inversion(
            merged[key], token="<mix>", text_encoder=model, tokenizer=tokenizer
        )
        assert torch.equal(loaded_rows(model, tokenizer, "<mix>", 3), merged[key])


START, END = noise(2, 64, seed=50)


def vision(*rows, dtype=torch.float32):
    return {"qwen3vl_8b": torch.vstack(rows).to(dtype)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_boundaries_are_model_as_bit_for_bit(coalesce, dtype):
    first, second = (torch.vstack([START, body]) for body in relatives(2, 6, 64))
    inputs = (
        vision(START, first, END, dtype=dtype),
        vision(START + 0.01, second, END * 2, dtype=dtype),
    )
    options = {
        "config": settings_with("balanced_sim_mean", "embedding", global_scale=2),
        "threshold": -1,
        "window": 1,
    }
    merged = coalesce(*inputs, vision_boundaries=True, target=3, **options)
    result, bodies = merged["qwen3vl_8b"], (vision(body, dtype=dtype) for body in (first, second))
    assert torch.equal(result[[0, -1]], inputs[0]["qwen3vl_8b"][[0, -1]])
    assert torch.equal(result[1:-1], coalesce(*bodies, target=3, **options)["qwen3vl_8b"])
    [found] = merged.report.embeddings
    assert sorted(n for row in found.rows for n in row.sources.get("B", [])) == list(range(1, 8))
    assert found.inputs[1].boundary_cosines == pytest.approx((1, 1), abs=1e-3)


@pytest.mark.parametrize("ours", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("theirs", [torch.float16, torch.bfloat16, torch.float32])
def test_a_references_boundaries_survive_any_dtype(coalesce, save, ours, theirs):
    clean = vision(START, noise(2, 64), END, dtype=theirs)
    merged = coalesce(vision(START, noise(3, 64), END, dtype=ours), boundary_reference=save(clean))
    result = merged["qwen3vl_8b"]
    assert result.dtype == (ours if ours == theirs else torch.float32)
    assert torch.equal(result[[0, -1]].float(), clean["qwen3vl_8b"][[0, -1]].float())


def test_fp64_boundaries_are_kept_unless_another_dtype_is_forced(coalesce):
    rows = torch.vstack([START, noise(3, 64), END]).double() / 3
    kept = coalesce({KEY: rows}, vision_boundaries=True)
    assert torch.equal(kept[KEY][[0, -1]], rows[[0, -1]])
    assert "rounded" not in kept.warnings
    forced = coalesce({KEY: rows}, vision_boundaries=True, save_dtype="fp16", override_dtype=True)
    assert "boundary rows of emb_params are rounded to F16" in forced.warnings


def test_the_best_pair_is_named_by_its_rows_in_the_result(coalesce):
    rows = vision(START, noise(3, 64)[[0, 1, 2, 0]], END)
    assert "rows 1 and 4 with cosine 1.0000" in coalesce(rows, vision_boundaries=True).warnings


@pytest.mark.parametrize("seed", range(8))
def test_identical_wide_boundaries_reach_a_threshold_of_one(plan, save, seed):
    start, end, body = noise(3, 5120, seed=seed)
    start[7] = end[9] = 3000
    clean = save(vision(start, body, end))
    options = {"coalescing": True, "boundary_reference": clean, "boundary_threshold": 1}
    plan(vision(body, start, body, end), **options)
    with pytest.raises(StudioError, match=r"ambiguous.*with one image\.$"):
        plan(vision(start, body, end, body, end), **options)


def test_wrong_outer_rows_are_refused_with_their_scores(plan):
    body = noise(4, 64)
    with pytest.raises(
        StudioError, match=r"in1.safetensors: has no vision .*rows 0 and 5 score 1.0000 and -1.0000"
    ):
        plan(
            vision(START, body, END),
            vision(START, body, -END),
            coalescing=True,
            vision_boundaries=True,
        )


def test_the_search_trims_template_rows_and_writes_the_references_boundaries(coalesce, save):
    clean, body = save(vision(START, noise(2, 64), END), "clean.safetensors"), noise(4, 64, seed=1)
    old = vision(END, noise(2, 64, seed=2), START + 0.05, body, END + 0.05, noise(2, 64, seed=3))
    merged = coalesce(old, boundary_reference=clean)
    assert torch.equal(merged["qwen3vl_8b"], torch.vstack([START, body, END]))
    [found] = merged.report.embeddings[0].inputs
    assert (found.trimmed, found.boundary_rows) == ([0, 1, 2, 9, 10], (3, 8))
    record = json.loads(metadata_of(merged.path)["cwb.merge"])
    assert record["operation"] == "coalesce"
    assert record["options"]["boundary_reference"] == "clean.safetensors"
    with pytest.raises(StudioError, match="is an input"):
        coalesce(old, boundary_reference=clean, output=clean, overwrite=True)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([noise(5, 64)], r"no vision boundaries: at best, rows \d and \d score"),
        ([END, noise(3, 64), START], "no vision boundaries"),
        ([START + noise(64), noise(3, 64, seed=1), END], r"rows 0 and 4 score 0\.\d+ and 1.0000"),
        (
            [START, noise(2, 64), END, END + 0.02],
            "ambiguous: rows 0 and 3 score .*, and rows 0 and 4 score",
        ),
        (
            [START + 0.02, START, noise(2, 64), END],
            "ambiguous: rows 1 and 4 score .*, and rows 0 and 4 score",
        ),
        ([START, END], "no rows between"),
        ([START], "one row"),
    ],
)
def test_the_search_never_guesses(plan, save, rows, cause):
    with pytest.raises(StudioError, match=cause):
        plan(
            vision(*rows),
            coalescing=True,
            boundary_reference=save(vision(START, noise(2, 64), END)),
        )
