"""What visitors may name, and what becomes of their files."""

import os
import shlex
import time
from dataclasses import replace
from pathlib import Path

import pytest

from engine.errors import StudioError
from engine.jobs import sweeper
from engine.jobs.deployment import Deployment
from tests import loras
from tests.engine.jobs.support import ADA, BEN, assert_merged, ended
from tests.support import noise, relatives, settings_with, until
from ui.repeat import command_of

SHARED = {"logins": "ada:1"}


def test_a_second_visitor_reaches_nothing_of_the_first(serve, upload):
    service = serve()
    options, tensors = upload(service)
    assert_merged(service, job := service.submit(ADA, "merge", options), tensors)
    again = {"inputs": service.references(ended(service, job)) * 2, "output": "twice"}
    assert service.jobs(BEN) == []
    for action in (service.status, service.cancel, service.delete, service.again):
        with pytest.raises(StudioError, match="no such job"):
            action(BEN, job.id)
    assert "no such job" in service.check(BEN, "merge", again).refusal
    assert service.opened_by(f"{job.id}-é") is service.opened_by(job.id) is None
    later = service.submit(ADA, "merge", again)
    service.delete(ADA, job.id)
    assert not service.paths.folder(job).exists()
    assert ended(service, service.again(ADA, later.id)).state == "done"


def test_a_shared_deployment_keeps_visitors_within_bounds(serve, upload, save, tmp_path):
    secret, models = save({"w": noise(4, 6)}, "secret.safetensors"), tmp_path / "models"
    save({"w": noise(4, 6)}, "models/custom_nodes/x.safetensors")
    save({"w": noise(4, 6)}, "models/checkpoints/x.safetensors")
    service = serve(models_dir=models, **SHARED)
    options, _ = upload(service)
    first, key = options["inputs"][0], options["inputs"][0].split("/")[2]
    for reference in (
        *(str(secret), "secret.safetensors", "models://../secret.safetensors", "models://"),
        *("models://checkpoints/../../secret.safetensors", "models://custom_nodes/x.safetensors"),
        *(f"upload://{key}/../../../secret.safetensors", f"upload://{key}", "upload://", "job://"),
        *("example://../../secret.safetensors", f"file://{secret}", "a\0b"),
    ):
        assert service.check(ADA, "merge", options | {"inputs": [first, reference]}).refusal
    for name in ("../x", "/x", "a/../../x", ".x", "a\\b", "C:x", "a\nb", "a//b", "x" * 201):
        assert (
            "cannot name a result"
            in service.check(ADA, "merge", options | {"output": name}).refusal
        )
    assert (
        "shared deployment" in service.check(ADA, "merge", options | {"lazy_load": False}).refusal
    )
    with pytest.raises(StudioError, match="Only uploaded files"):
        service.paths.take_uploads([service.paths.incoming / ".." / ".." / secret.name])
    job = service.submit(
        ADA, "merge", options | {"inputs": [first, "models://checkpoints/x.safetensors"]}
    )
    [result] = service.paths.results(ended(service, job)).values()
    assert result.is_relative_to(service.paths.folder(job))
    assert job.keep_s == 24 * 3600


def test_a_mistaken_reference_is_not_called_an_expired_upload(serve, upload):
    service = serve(cpu_workers=0)
    options, _ = upload(service)
    job = service.submit(ADA, "merge", options)
    for reference, remedy in {
        "https://huggingface.co/me/model": "give hf://owner/repo/path",
        f"job://{job.id}/mix.safetensors": "has no such result",
    }.items():
        refusal = service.check(ADA, "merge", options | {"inputs": [reference] * 2}).refusal
        assert refusal.startswith(reference)
        assert remedy in refusal


def test_tokens_are_the_visitors_own_and_never_stored(serve, hub, held, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "hf_host")
    hub.gate.set()
    hub.private["me/models"] = "hf_ada"
    service = serve(**SHARED)
    assert "or it is private" in service.check(BEN, "merge", held).refusal
    job = service.submit(replace(ADA, token="hf_ada"), "merge", held)
    assert_merged(service, job, relatives(2, 4, 6))
    assert hub.tokens == {"", "hf_ada"}
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hf_ada" in path.read_bytes() or "models--me" in str(path) for path in files)


def test_a_job_that_has_lost_its_token_asks_for_it(serve, hub, held):
    service, visitor = serve(), replace(ADA, token="hf_ada")
    service.submit(visitor, "merge", held)
    until(lambda: hub.downloads)
    job = service.submit(visitor, "merge", held)
    assert "Enter yours again" in ended(serve(), job).ending.message


def test_results_go_to_the_models_folder_by_their_kind(serve, save, tmp_path):
    for seed, name in enumerate(("a", "sub/b")):
        save(loras.lora({"lora_unet_x": loras.pair(seed=seed)}), f"models/loras/{name}.safetensors")
    for name in (
        "pipe/model_index.json",
        "pipe/unet/config.json",
        "pipe/unet/m.safetensors",
        ".x/y.safetensors",
    ):
        save({"w": noise(1)}, f"models/checkpoints/{name}")
    (tmp_path / "models/loras/sub/loop").symlink_to(tmp_path / "models/loras")
    service = serve(models_dir=tmp_path / "models")
    pipeline, *inputs = service.paths.list_models(["checkpoints", "loras", "vae"])
    assert [pipeline, *inputs] == [
        f"models://{name}"
        for name in ("checkpoints/pipe", "loras/a.safetensors", "loras/sub/b.safetensors")
    ]
    options, result = (
        {"inputs": inputs, "output": "faces/mix"},
        tmp_path / "models/loras/faces/mix.safetensors",
    )
    first = ended(service, service.submit(ADA, "merge", options))
    assert service.paths.results(first) == {"faces/mix.safetensors": result}
    assert service.check(ADA, "merge", options).refusal.startswith(
        "loras/faces/mix.safetensors: exists"
    )
    second = ended(
        service, service.submit(ADA, "merge", options | {"overwrite": True, "weight": [1, 2]})
    )
    assert service.paths.results(first) == {}
    service.delete(ADA, second.job.id)
    assert list(result.parent.iterdir()) == [result]


def test_files_uploaded_with_their_configuration_give_a_folder(serve, save):
    service, inputs = serve(), []
    for seed in range(2):
        weights = save(
            {"w": noise(4, 6, seed=seed)}, service.paths.incoming / f"{seed}/model.safetensors"
        )
        weights.with_name("config.json").write_text("{}")
        inputs += service.paths.take_uploads(sorted(weights.parent.iterdir()))
    status = ended(service, service.submit(ADA, "merge", {"inputs": inputs, "output": "a/mix"}))
    assert list(service.paths.results(status)) == ["a/mix/config.json", "a/mix/model.safetensors"]
    assert service.references(status) == [f"job://{status.job.id}/a/mix"]


def test_the_command_of_a_job_gives_the_same_bytes(serve, upload, cli, monkeypatch):
    service, config = serve(), settings_with(power_alpha=7).model_dump()
    extra = {"config": config, "weight": [2, 1], "exclude": ["-x '$(y)'"], "lazy_load": False}
    job = service.submit(ADA, "merge", upload(service, output="-my mix", **extra)[0])
    [result] = service.paths.results(ended(service, job)).values()
    monkeypatch.chdir(service.paths.incoming / "0")
    Path("config.json").write_bytes((service.paths.reports(job) / "config.json").read_bytes())
    assert cli(*shlex.split(command_of(job))[1:]).exit_code == 0
    assert Path(result.name).read_bytes() == result.read_bytes()


def test_the_command_tells_inputs_of_one_name_apart(serve, upload):
    service = serve(cpu_workers=0)
    (a, b), (other, _) = (upload(service, seed)[0]["inputs"] for seed in (0, 1))
    job = service.submit(ADA, "merge", {"inputs": [a, b, other], "output": "mix"})
    assert command_of(job) == "consensus merge 1/a.safetensors b.safetensors 3/a.safetensors -o mix"


def test_limits_on_the_queue(serve, upload):
    service = serve(cpu_workers=0, max_jobs=2, max_queue=3)
    options, _ = upload(service)
    jobs = [service.submit(visitor, "merge", options) for visitor in (ADA, ADA, BEN)]
    for visitor, limit in ((ADA, "You have 2 unfinished"), (BEN, "limit of 3 jobs")):
        with pytest.raises(StudioError, match=limit):
            service.submit(visitor, "merge", options)
    service.cancel(ADA, jobs[0].id)
    assert service.position(service.submit(ADA, "merge", options)) == 3


def test_only_jobs_of_a_shared_deployment_expire(serve, upload, monkeypatch, cli):
    private, shared = serve(), serve(cpu_workers=0, **SHARED)
    options, tensors = upload(private)
    kept, expiring = (service.submit(ADA, "merge", options) for service in (private, shared))
    ended(shared, kept), ended(shared, expiring)
    later = time.time() + 25 * 3600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        sweeper.expire(shared.store, shared.paths)
    assert [status.job for status in shared.jobs(ADA)] == [kept]
    assert os.listdir(shared.paths.data / "jobs") == [kept.id]  # noqa: PTH208
    assert not [*shared.paths.uploads.iterdir(), *shared.paths.incoming.iterdir()]
    assert "uploads are kept for 24 hours" in private.check(ADA, "merge", options).refusal
    assert_merged(private, private.again(ADA, kept.id), tensors)
    monkeypatch.setenv("CONSENSUS_DATA_DIR", str(private.paths.data))
    assert kept.id in cli("jobs").stdout
    assert kept.id not in cli("jobs", "--delete", kept.id).stdout


def test_a_result_is_pushed_privately_with_a_card(serve, upload, hub, tmp_path):
    service, visitor = serve(**SHARED), replace(ADA, token="hf_ada")
    merged = ended(service, service.submit(ADA, "merge", upload(service)[0]))
    options = {"inputs": service.references(merged), "output": "ada/mix"}
    assert "needs a token" in service.check(ADA, "push", options).refusal
    assert ended(service, service.submit(visitor, "push", options)).state == "done"
    files, [result] = hub.repos["ada/mix"], service.paths.results(merged).values()
    assert (hub.private, files["mix.safetensors"]) == ({"ada/mix": "hf_ada"}, result.read_bytes())
    assert b"a.safetensors, b.safetensors" in files["README.md"]
    assert bytes(tmp_path) not in files["README.md"]
    assert b"Consensus-Weighted" not in files["README.md"]  # only the record knows the method
    hub.repos["ada/open"] = {}
    for name, why in {
        "ada/mix": "exists already",
        "ada/open": "is public",
        "x": "owner/name",
    }.items():
        with pytest.raises(StudioError, match=why):
            service.submit(visitor, "push", options | {"output": name})
    assert hub.repos["ada/open"] == {}


@pytest.mark.parametrize(
    ("variables", "shared"),
    [
        ({}, False),
        ({"CONSENSUS_HOST": "0.0.0.0"}, True),
        ({"CONSENSUS_LOGINS": "a:b"}, True),
        ({"SPACE_ID": "a/b"}, True),
    ],
)
def test_which_deployments_are_shared(monkeypatch, variables, shared):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    deployment = Deployment.load(max_jobs=7)
    assert (deployment.shared, bool(deployment.keep_hours), deployment.max_jobs) == (
        shared,
        shared,
        7,
    )


def test_a_bad_setting_is_named_without_its_value():
    with pytest.raises(StudioError, match=r"^CONSENSUS_LOGINS: give name:password") as raised:
        Deployment.load(logins="hunter2")
    assert "hunter2" not in str(raised.value)
