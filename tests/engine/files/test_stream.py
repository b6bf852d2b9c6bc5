"""Merging from the Hub by range, and the Hub's cache without room or without a connection."""

import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from engine.errors import StudioError
from engine.files import stream
from engine.files.hub import HubClient
from engine.files.references import Reference
from engine.progress import unwatched
from tests.engine.files.test_hub import lora
from tests.support import noise
from ui.operations import OPERATIONS

BLOCK = 1 << 16
TENSOR = 256 * 128 * 4
A, B = "hf://me/models/a.safetensors", "hf://me/models/b.safetensors"


def model(seed):
    return {f"layer{i}.weight": noise(256, 128, seed=seed + i) for i in range(8)}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Blocks are small, and waits are noted and skipped."""
    monkeypatch.setattr(stream, "BLOCK_BYTES", BLOCK)
    seconds = []
    for module in ("engine.files.hub", "huggingface_hub.utils._http"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def pair(hub, save, cli, tmp_path):
    """Two models on the Hub. `merge` checks that its result is that of the local files."""
    paths = save(model(0), "a.safetensors"), save(model(9), "b.safetensors")
    hub.publish("me/models", *paths)
    output = tmp_path / "remote/m.safetensors"
    cli("merge", *paths, "-o", tmp_path / "local/m")

    def check():
        assert output.read_bytes() == (tmp_path / "local/m.safetensors").read_bytes()

    def merge(*options):
        cli("merge", A, B, "-o", output, "--overwrite", *options)
        check()

    def plan(client=None, **options):
        operation = OPERATIONS["merge"]
        request = operation.request_type(inputs=[A, B], output=str(output), **options)
        return operation.plan(request, client or HubClient(), unwatched)

    return SimpleNamespace(merge=merge, plan=plan, check=check, output=output, paths=paths)


def fetched(hub):
    """Bytes beyond the first request for each file, which is for its header."""
    return sum(length for _, start, length in hub.ranges if start)


@pytest.mark.parametrize("quirk", [None, "serves_ranges", "lists_sizes"])
def test_streaming_gives_the_same_bytes_and_stores_nothing(hub, pair, tmp_path, quirk):
    if quirk:
        setattr(hub, quirk, False)
    pair.merge("--stream")
    assert not (tmp_path / "hub").exists()
    assert list(pair.output.parent.iterdir()) == [pair.output]


def test_each_used_tensor_is_fetched_once_and_no_other(hub, pair):
    pair.plan(stream=True, discard=["layer[01]"], exclude=["layer2"]).run(unwatched)
    assert fetched(hub) == (6 + 5) * TENSOR


def test_small_tensors_share_requests(hub, save, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 16 << 20)
    paths = save(lora(0), "a.safetensors"), save(lora(1), "b.safetensors")
    hub.publish("me/models", *paths)
    cli("merge", A, B, "--stream", "-o", tmp_path / "remote/m")
    cli("merge", *paths, "-o", tmp_path / "local/m")
    remote, local = (tmp_path / place / "m.safetensors" for place in ("remote", "local"))
    assert remote.read_bytes() == local.read_bytes()
    # The header, the alphas and the factors.
    assert Counter(name for name, _, _ in hub.ranges) == {path.name: 3 for path in paths}


def test_baking_converting_and_splitting_stream_too(hub, save, cli, tiny, tmp_path):
    factors = {"layer3.lora_A.weight": noise(4, 128), "layer3.lora_B.weight": noise(256, 4)}
    base, adapter = save(model(0), "base.safetensors"), save(factors, "adapter.safetensors")
    hub.publish("me/all", base, adapter, tiny.first)
    for command, *paths in (("bake", base, adapter), ("convert", adapter), ("split", tiny.first)):
        remote, local = tmp_path / command / "remote", tmp_path / command / "local"
        cli(command, *(f"hf://me/all/{p.name}" for p in paths), "--stream", "-o", remote / "m")
        cli(command, *paths, "-o", local / "m")
        results = [
            [p.read_bytes() for p in sorted(f.rglob("*.safetensors"))] for f in (remote, local)
        ]
        assert results[0] == results[1] != []
    assert hub.downloads == []


@pytest.mark.parametrize(("kept_blocks", "passes"), [(8, 1), (2, 2)])
def test_a_second_pass_is_right_and_fetched_again_only_beyond_the_budget(
    hub, monkeypatch, kept_blocks, passes
):
    monkeypatch.setattr(stream, "KEPT_BYTES", kept_blocks * BLOCK)
    content = noise(1024, 256).numpy().tobytes()
    hub.repos["me/data"] = {"file": content}
    path, start, size = HubClient().open(Reference("hf://me/data/file")), 8 * BLOCK, 8 * BLOCK
    blocks = stream.Stream([[(path, start, size)]])
    tile = memoryview(bytearray(size // 32))
    for offset in [*range(start, start + size, len(tile))] * 2:
        blocks.sources[path].read(offset, tile)
        assert tile == content[offset : offset + len(tile)]
    assert fetched(hub) == passes * size
    blocks.sources[path].read(start - 5, tile)  # which no step has named
    assert tile == content[start - 5 :][: len(tile)]
    blocks.close()


def test_a_dropped_connection_goes_on_where_it_stopped(hub, pair):
    hub.cuts = [1000, 0, 1, BLOCK - 1]
    pair.merge("--stream")
    assert hub.cuts == []
    assert fetched(hub) == 16 * TENSOR + 4 * BLOCK - (1000 + 1 + BLOCK - 1)


def test_a_connection_that_always_drops_is_one_error(hub, pair):
    hub.cuts = [0] * 1000
    with pytest.raises(StudioError, match=r"^hf://me/models/.\.safetensors: the transfer failed"):
        pair.merge("--stream")
    assert list(pair.output.parent.iterdir()) == []


def test_a_429_is_waited_out_for_as_long_as_it_asks(hub, pair, waits):
    hub.api_hiccups = [429]
    task = pair.plan(stream=True)
    hub.hiccups = [429, 429]
    task.run(unwatched)
    pair.check()
    assert sum(seconds >= 7 for seconds in waits) == 3


def test_a_429_without_end_is_one_error(hub, pair):
    task = pair.plan(stream=True)
    hub.hiccups = [429] * 1000
    with pytest.raises(StudioError, match="status 429"):
        task.run(unwatched)
    assert not pair.output.exists()


def test_a_commit_that_arrives_midway_changes_nothing(hub, pair, save):
    task = pair.plan(stream=True)
    hub.new_commit()
    hub.publish("me/models", save(model(5), "new/b.safetensors"))
    task.run(unwatched)
    pair.check()


@pytest.mark.parametrize("change", [lambda data: data[:-1] + b"1", lambda data: data + b"?", None])
def test_a_file_that_changes_under_its_commit_is_one_error(hub, pair, change):
    task, files = pair.plan(stream=True), hub.repos["me/models"]
    content = files.pop("b.safetensors")
    if change:
        files["b.safetensors"] = change(content)
    with pytest.raises(StudioError, match=f"^{B}: .*{'changed on the Hub' if change else '404'}"):
        task.run(unwatched)
    assert list(pair.output.parent.iterdir()) == []


def test_a_shared_deployment_streams(hub, pair, tmp_path):
    caches = dict.fromkeys(map(Reference, (A, B)), tmp_path / "job")
    pair.plan(HubClient(False, caches)).run(unwatched)
    pair.check()
    assert (hub.downloads, (tmp_path / "job").exists()) == ([], False)


def leave_room_for(monkeypatch, models):
    free = int(models * 8 * TENSOR)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


@pytest.mark.parametrize(("room", "downloads"), [(2.5, 0), (3.5, 2)])
def test_inputs_that_would_not_fit_beside_the_result_are_streamed(
    hub, pair, monkeypatch, room, downloads
):
    leave_room_for(monkeypatch, room)
    pair.merge()
    assert len(hub.downloads) == downloads


def test_after_a_new_commit_unchanged_files_need_no_room_and_no_download(hub, pair, monkeypatch):
    pair.merge()
    hub.new_commit()
    leave_room_for(monkeypatch, 1.5)
    pair.merge()
    assert (len(hub.downloads), fetched(hub)) == (2, 0)


@pytest.mark.parametrize("by_variable", [False, True])
def test_what_is_cached_merges_without_a_connection(hub, pair, save, cli, monkeypatch, by_variable):
    hub.publish("me/models", save(model(3), "c.safetensors"))
    pair.merge()
    hub.unreachable = True
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", by_variable)
    pair.merge()
    with pytest.raises(StudioError, match=r"c\.safetensors: is not in the cache"):
        cli("merge", A, "hf://me/models/c.safetensors", "-o", pair.output, "--overwrite")
    with pytest.raises(StudioError, match=r"transfer failed|HF_HUB_OFFLINE is set"):
        pair.plan(HubClient(False))  # a visitor


def test_smollm2_streams_to_the_same_tensors(cli, tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_hub_download

    monkeypatch.undo()
    repos = [f"HuggingFaceTB/SmolLM2-135M{tag}" for tag in ("", "-Instruct")]
    try:
        files = [hf_hub_download(repo, "model.safetensors") for repo in repos]
    except OSError as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")
    cli("merge", *files, "-o", tmp_path / "local")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    cli("merge", *(f"hf://{repo}" for repo in repos), "--stream", "-o", f"{tmp_path}/smol/")
    assert {path.name for path in tmp_path.iterdir()} == {"local.safetensors", "smol"}
    streamed, local = map(
        load_file, (tmp_path / "smol/model.safetensors", tmp_path / "local.safetensors")
    )
    torch.testing.assert_close(streamed, local, rtol=0, atol=0)


def test_a_cache_without_a_list_of_files_passes_for_no_whole_pipeline(hub, save, cli, tmp_path):
    from huggingface_hub import hf_hub_download

    for part in ("unet", "vae"):
        save(model(0), f"pipe/{part}/diffusion_pytorch_model.safetensors")
        (tmp_path / f"pipe/{part}/config.json").write_text("{}")
    (tmp_path / "pipe/model_index.json").write_text("{}")
    hub.publish("me/pipe", tmp_path / "pipe")

    def merge(reference, *, reachable=False):
        hub.unreachable = not reachable
        cli("merge", reference, reference, "-o", f"{tmp_path}/out/", "--overwrite")

    for name in hub.repos["me/pipe"]:
        if not name.startswith("vae"):
            hf_hub_download("me/pipe", name)
    with pytest.raises(StudioError, match=r"^hf://me/pipe: .* only a part of it"):
        merge("hf://me/pipe")
    merge("hf://me/pipe/unet")
    merge("hf://me/pipe/unet", reachable=True)  # downloads nothing, and notes the list
    with pytest.raises(StudioError, match=r"^hf://me/pipe/vae/.*: is not in the cache"):
        merge("hf://me/pipe")


def test_a_peft_lora_whose_configuration_may_be_uncached_is_refused(hub, save, cli, tmp_path):
    from huggingface_hub import hf_hub_download

    shapes = {"A": (4, 128), "B": (256, 4)}
    factors = {f"base_model.model.layer3.lora_{f}.weight": noise(*s) for f, s in shapes.items()}
    hub.publish("me/lora", save(factors, "style.safetensors"))
    hub.repos["me/lora"]["adapter_config.json"] = b'{"r": 4, "lora_alpha": 8}'
    hf_hub_download("me/lora", "style.safetensors")
    hub.unreachable = True
    base = save(model(0), "base.safetensors")
    with pytest.raises(StudioError, match=r"the cache may lack its adapter_config\.json"):
        cli("bake", base, "hf://me/lora/style.safetensors", "-o", tmp_path / "m")
