import json
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from editanything.request import EditRequest
from engine.errors import StudioError
from engine.files.download import _bar_for, download, local_path
from engine.files.hub import HubClient
from engine.files.publish import Destination
from engine.files.references import Reference
from engine.progress import unwatched
from tests.served import COMMAND
from tests.support import metadata_of, noise


def model(seed, width=64):
    return {f"layer{i}.weight": noise(64, width, seed=seed + i) for i in range(40)}


def lora(seed):
    tensors = {}
    for i in range(40):
        tensors[f"lora_unet_l{i}.lora_down.weight"] = noise(4, 1024, seed=seed + i)
        tensors[f"lora_unet_l{i}.lora_up.weight"] = noise(1024, 4, seed=seed + i)
        tensors[f"lora_unet_l{i}.alpha"] = torch.tensor(2.0).half()
    return tensors


@pytest.mark.parametrize("make", [model, lora, lambda seed: {"emb_params": noise(200, 768) + seed}])
def test_a_hub_input_gives_the_same_bytes_and_a_dry_run_downloads_nothing(
    cli, hub, save, tmp_path, make
):
    a, b = save(make(0), "a b.safetensors"), save(make(1), "b.safetensors")
    hub.publish("me/models", a, b)
    remote = ["hf://me/models@v1/a b.safetensors", b, "-o", tmp_path / "remote/m"]
    cli("merge", *remote, "--dry-run", "--report", tmp_path / "dry.json")
    assert hub.downloads == []
    cli("merge", *remote)
    cli("merge", a, b, "-o", tmp_path / "local/m")
    written = (tmp_path / "remote/m.safetensors").read_bytes()
    assert written == (tmp_path / "local/m.safetensors").read_bytes()
    assert json.loads((tmp_path / "dry.json").read_text())["output_bytes"] == len(written)
    assert hub.downloads == ["a b.safetensors"]


def test_a_folder_is_fetched_without_its_other_variants(cli, hub, save, tmp_path):
    for name in ("base", "tuned"):
        for file in ("model", "model.fp16", "onnx/model"):
            save(model(len(name)), f"{name}/{file}.safetensors")
        (tmp_path / name / "config.json").write_text("{}")
        hub.publish(f"me/{name}", tmp_path / name)
    cli("merge", "hf://me/base", "hf://me/tuned", "-o", f"{tmp_path}/out/")
    assert set(hub.downloads) == {"config.json", "model.safetensors"}
    assert (tmp_path / "out/config.json").read_text() == "{}"
    record = json.loads(metadata_of(tmp_path / "out/model.safetensors")["cwb.merge"])
    assert record["options"]["inputs"] == ["base", "tuned"]
    assert len(load_file(tmp_path / "out/model.safetensors")) == 40
    assert json.loads(cli("inspect", "hf://me/base", "--json").stdout)["tensors"] == 40


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("hf://me/none/a.safetensors", "no such repository"),
        ("hf://me/models@v9/a.safetensors", "no such repository or revision"),
        ("hf://me/models/none.safetensors", "no such file"),
        ("hf://me/models/../a.safetensors", "no such file"),
        ("hf://me", "no Hub reference"),
        ("hf://me/models/cut.safetensors", "is truncated"),
        ("hf://me/models/lora.safetensors", "is a LoRA"),
    ],
)
def test_refusals_name_the_reference_and_precede_downloads(
    cli, hub, save, tmp_path, reference, cause
):
    hub.publish(
        "me/models", a := save(model(0), "a.safetensors"), save(lora(0), "lora.safetensors")
    )
    hub.repos["me/models"]["cut.safetensors"] = a.read_bytes()[:-1]
    with pytest.raises(StudioError, match=f"^{reference}: .*{cause}"):
        cli("merge", a, reference, "-o", tmp_path / "m")
    assert hub.downloads == []


def test_a_dropped_download_is_an_error_and_the_next_try_works(
    cli, hub, save, tmp_path, monkeypatch
):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.publish("me/models", a := save(model(0), "a.safetensors"))
    arguments = "merge", a, "hf://me/models/a.safetensors", "-o", tmp_path / "m"
    hub.drops = True
    with pytest.raises(StudioError, match="the transfer failed"):
        cli(*arguments)
    assert not list(tmp_path.glob("m*"))
    hub.drops = False
    assert cli(*arguments).exit_code == 0


def test_an_edit_from_the_hub_checks_sizes_first(cli, hub, save, tiny, tmp_path):
    from tests.ltx import random_checkpoint

    hub.publish("me/ltx", tiny.model)
    cli("split", tiny.continuation, "-o", tmp_path / "halves")
    hub.publish("me/ea", tmp_path / "halves", save(random_checkpoint(64), "wide.safetensors"))
    edit = ["edit", "--guide", tiny.guide, "--reference", tiny.reference, "--prompt", "Add"]
    edit += ["--model", "me/ltx", "--steps", 1, "-o", tmp_path / "out"]
    with pytest.raises(
        StudioError, match=r"hf://me/ea/wide\.safetensors: .* the model needs 32x32"
    ):
        cli(*edit, "--lora", "hf://me/ea/wide.safetensors")
    assert hub.downloads == []
    [standard] = tmp_path.glob("halves/*.standard.*")
    assert ".module.safetensors" in cli(*edit, "--lora", f"hf://me/ea/{standard.name}").stdout
    assert (tmp_path / "out.mp4").stat().st_size
    assert not [name for name in hub.downloads if name.startswith(("audio_vae", "vocoder"))]
    hub.publish("me/lone", standard)
    alone = cli(*edit, "--lora", f"hf://me/lone/{standard.name}", "--overwrite")
    assert "without its module" in alone.stderr


def test_media_on_the_hub_and_the_size_of_a_folder_before_its_download(
    cli, hub, save, tmp_path, tiny
):
    save(model(0), "base/model.safetensors")
    (tmp_path / "base/tokenizer.json").write_bytes(bytes(1_000_000))
    hub.publish("me/base", tmp_path / "base")
    command = "merge", "hf://me/base", "hf://me/base", "-o", f"{tmp_path}/out/"
    assert "(1.7 MB)" in cli(*command, "--dry-run").stdout
    hub.publish("me/media", tiny.guide, tiny.reference)
    media = "--guide", "hf://me/media/guide.mp4", "--reference", "hf://me/media/reference.png"
    cli(
        "edit",
        *media,
        "--model",
        tiny.model,
        "--lora",
        tiny.first,
        "--prompt",
        "Add",
        "-o",
        tmp_path / "new",
    )
    assert (tmp_path / "new.mp4").exists()


@pytest.fixture
def merging(hub, save, tmp_path):
    """The arguments of a merge with one input on the Hub."""
    hub.publish("me/models", a := save(model(0), "a.safetensors"))
    return "merge", a, "hf://me/models/a.safetensors", "-o", tmp_path / "m"


def test_a_busy_hub_is_asked_again_for_headers(cli, hub, merging, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.hiccups = [503, 429]
    assert cli(*merging, "--dry-run").exit_code == 0
    hub.hiccups = [503] * 9
    with pytest.raises(StudioError, match="status 503"):
        cli(*merging, "--dry-run")


def test_a_portal_offline_mode_and_a_cache_that_cannot_be_made(
    cli, hub, merging, tmp_path, monkeypatch
):
    (tmp_path / "hub").touch()
    with pytest.raises(StudioError, match="hub: cannot be written"):
        cli(*merging)
    hub.portal = True
    with pytest.raises(StudioError, match="Check the connection"):
        cli(*merging)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(StudioError, match="HF_HUB_OFFLINE is set"):
        cli(*merging)


def test_a_failure_of_xet_is_a_message(hub, merging, tmp_path):
    hub.xet = True
    variables = os.environ | {"HF_XET_CACHE": str(tmp_path / "xet"), "HF_HUB_DISABLE_XET": "0"}
    done = subprocess.run(
        [COMMAND, *merging], env=variables, capture_output=True, text=True, check=False
    )
    assert "a.safetensors: the transfer failed" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_xet_download_counts_each_byte_once():
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    seen, figures = [], {"total_bytes": 100}
    for kind in ("total_bytes", "total_transfer_bytes"):
        figures |= {f"{kind}_completed": 30, f"{kind}_completion_rate": 1.0}
    bar = _bar_for(seen.append, 100)
    with XetDownloadProgressReporter(reconstruction_desc="", log_level=0, tqdm_class=bar) as xet:
        xet.update_progress(SimpleNamespace(**figures))
    assert seen[-1].done == 30


def edit_request(tiny, **options):
    fields = {"guide": tiny.guide, "reference": tiny.reference, "model": tiny.model}
    return EditRequest(prompt="Add", output="out", **fields | options)


@pytest.mark.parametrize("half", ["module", "editanything_module", None])
def test_the_module_is_the_one_that_the_hub_has(hub, tiny, half):
    names = ["v1/x.standard", "x.module", *[f"v1/x.{half}"] * bool(half)]
    hub.repos["me/ea"] = {f"{name}.safetensors": b"" for name in names}
    request = edit_request(tiny, lora="hf://me/ea@v1/v1/x.standard.safetensors")
    expected = half and (f"hf://me/ea@v1/v1/x.{half}.safetensors")
    assert str(request.completed(HubClient()).module) == str(expected)


def test_a_module_is_downloaded_to_where_its_standard_half_is(hub, save, tmp_path):
    halves = [save(model(i), f"x.{n}.safetensors") for i, n in enumerate(("standard", "module"))]
    hub.publish("me/ea", *halves)
    standard = Reference("hf://me/ea/x.standard.safetensors")
    module = HubClient(caches={standard: tmp_path / "job"}).open(standard).with_name(halves[1].name)
    download([module], {}, Destination(tmp_path, {}, False), unwatched)
    assert local_path(module).is_relative_to(tmp_path / "job")


def test_the_video_model_is_fetched_without_its_sound(hub, tiny, tmp_path):
    hub.publish("me/ltx", tiny.model)
    request = edit_request(tiny, model="hf://me/ltx")
    request = request.with_options(lora=tiny.first).resolved(HubClient())
    download([request.model], request.parts_used, Destination(tmp_path, {}, False), unwatched)
    folder = local_path(request.model)
    whole, fetched = ({path.name for path in top.iterdir()} for top in (tiny.model, folder))
    assert whole - fetched == {"audio_vae", "vocoder"}
