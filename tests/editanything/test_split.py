import json

import pytest
import torch
from safetensors.torch import load_file

from editanything.keys import in_module
from engine.errors import StudioError
from tests.ltx import checkpoint_shapes, random_checkpoint
from tests.support import metadata_of

FIRST = "ref_adaln_proj-role_embedding"
CONTINUATION = f"{FIRST}-ref_attn-ref_visual_proj"


@pytest.fixture
def split(cli, save, tmp_path):
    def run(tensors, name="ea.safetensors", *options, folder="halves", metadata=None):
        cli("split", save(tensors, name, metadata), "-o", tmp_path / folder, *options)
        return sorted((tmp_path / folder).glob("*"), reverse=True)

    return run


@pytest.mark.parametrize(
    ("extras", "counts", "name"),
    [
        (FIRST, [960, 5], f"v0.1_{FIRST}.all.safetensors"),
        (CONTINUATION, [960, 396], "v0.1.safetensors"),
        (CONTINUATION, [960, 396], f"v0.1_{FIRST}.SAFETENSORS"),
    ],
)
def test_the_halves_join_to_every_tensor_bit_for_bit(split, extras, counts, name):
    tensors = {k: v.bfloat16() for k, v in random_checkpoint(continuation=extras != FIRST).items()}
    paths = split(tensors, name, metadata={"reference_downscale_factor": "1"})
    assert [p.name for p in paths] == [
        f"v0.1_{extras}.{h}.safetensors" for h in ("standard", "module")
    ]
    standard, module = map(load_file, paths)
    assert [len(standard), len(module)] == counts
    torch.testing.assert_close(standard | module, tensors, rtol=0, atol=0)
    assert metadata_of(paths[0]) == metadata_of(paths[1])
    assert metadata_of(paths[0])["reference_downscale_factor"] == "1"


def test_the_real_shapes_have_the_published_sizes():
    for continuation, module_mb in ((False, 38.1), (True, 450.7)):
        shapes = checkpoint_shapes(4096, 128, continuation=continuation)
        sizes = [
            sum(2e-6 * torch.Size(s).numel() for k, s in shapes.items() if in_module(k) == half)
            for half in (False, True)
        ]
        assert sizes == [pytest.approx(1309, abs=0.5), pytest.approx(module_mb, abs=0.1)]


def test_the_pair_id_follows_the_values_and_not_the_name(split):
    ids = [
        metadata_of(split(random_checkpoint(seed=seed), f"{i}.safetensors", folder=f"f{i}")[0])
        for i, seed in enumerate((0, 0, 1))
    ]
    assert ids[0]["editanything.pair_id"] == ids[1]["editanything.pair_id"]
    assert ids[0]["editanything.pair_id"] != ids[2]["editanything.pair_id"]


@pytest.mark.parametrize("prefix", ["", "_", "diffusion_model.", "diffusion_model._"])
def test_older_spellings(split, prefix, tmp_path):
    older = {f"{prefix}role_embedding.weight", "ref_adaln_proj.proj.weight"}
    older |= {f"diffusion_model.{a}adaln_single.linear.lora_A.weight" for a in ("", "audio_")}
    plain = {"diffusion_model.prompt_adaln_single.linear.lora_A.weight", "a.attn1.to_q.alpha"}
    report = tmp_path / "report.md"
    paths = split(
        {key: torch.ones(3, 2) for key in older | plain}, "e.safetensors", "--report", report
    )
    assert [set(load_file(path)) for path in paths] == [plain, older]
    assert "never applied" in report.read_text()


def test_inspect_shows_what_the_report_does(split, cli, tmp_path):
    report = tmp_path / "r.json"
    standard, module = split(random_checkpoint(), "ea.safetensors", "--report", report)
    contents = json.loads(report.read_text())["contents"]
    assert (contents["build"], contents["settings"]["enable_role_embedding"]) == (
        "continuation",
        False,
    )
    renamed = standard.rename(tmp_path / "renamed.safetensors")
    shown = [
        json.loads(cli("inspect", p, "--json").stdout)["editanything"] for p in (renamed, module)
    ]
    assert shown[0]["groups"] + shown[1]["groups"] == contents["groups"]
    assert all(half["settings"] == contents["settings"] for half in shown)
    assert "The module half of the continuation build" in cli("inspect", module).stdout


def test_refusals(split, cli, tmp_path):
    standard, module = split(random_checkpoint())
    for path, cause in ((standard, "already the standard"), (module, "already the module")):
        with pytest.raises(StudioError, match=cause):
            cli("split", path, "-o", tmp_path / "again")
    with pytest.raises(StudioError, match="nothing to split off"):
        split(load_file(standard), "plain.safetensors")
    standard.unlink()
    with pytest.raises(StudioError, match="exists already"):
        split(random_checkpoint())
    assert list(module.parent.iterdir()) == [module]
