"""What earlier releases stored opens whole, and repeats to the same tensors."""

import hashlib
import json
import shlex
import sqlite3
import tarfile
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from engine.jobs.record import Job
from engine.jobs.service import Visitor
from engine.operations.merge.report import Report
from tests.engine.jobs.support import ended
from tests.loras import lora, pair
from tests.support import ROOT
from ui.repeat import command_of
from ui.web import job_view

OWNER = Visitor.of("key kept-for-the-tests")


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ROOT / "tests/data/released-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "jobs.json").read_text())


def assert_same_tensors(path, original):
    found, wanted = load_file(path), load_file(original)
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        # Another processor may round the last bit of an FP32 product another way.
        torch.testing.assert_close(found[name], tensor, rtol=1e-5, atol=1e-5)


def test_jobs_open_and_run_again(released, serve):
    service = serve()
    statuses = service.jobs(OWNER)
    assert {status.job.id for status in statuses} == released.keys()
    for status in statuses:
        [original] = service.paths.results(status).values()
        digest = hashlib.sha256(original.read_bytes()).hexdigest()
        assert digest == released[status.job.id]["sha256"]
        assert "<table" in job_view.report(service, status)
        if status.job.operation != "bake":
            report = service.paths.reports(status.job) / "report.json"
            assert Report.model_validate_json(report.read_text()).output == original.name
        again = ended(service, service.again(OWNER, status.job.id))
        assert again.state == "done", again.ending.message
        assert_same_tensors(*service.paths.results(again).values(), original)


def test_jobs_that_were_waiting_run(released, serve, tmp_path):
    originals = {}
    with closing(sqlite3.connect(tmp_path / "data/jobs.db")) as database, database:
        database.execute("delete from kv where key like '%/beat' or key like '%/outcome'")
        for job_id in released:
            # As 0.1.0 queued a job. It is not listed as open, so the sweeper cannot queue it anew.
            database.execute("insert into task (queue, data) values ('cpu', ?)", [job_id.encode()])
            result = tmp_path / "data/jobs" / job_id / "result"
            [originals[job_id]] = result.rename(tmp_path / job_id).iterdir()
    service = serve()
    for job_id, original in originals.items():
        status = ended(service, service.store.status(job_id).job)
        assert status.state == "done", status.ending.message
        assert_same_tensors(*service.paths.results(status).values(), original)


def test_their_commands_and_their_records_repeat_them(released, serve, cli, tmp_path, monkeypatch):
    service = serve(cpu_workers=0)
    for status in service.jobs(OWNER):
        job, [original] = status.job, service.paths.results(status).values()
        (folder := tmp_path / job.id).mkdir()
        monkeypatch.chdir(folder)
        for path in service.paths.folder(job).glob("inputs/*/*"):
            (folder / path.name).symlink_to(path)
        assert cli(*shlex.split(command_of(job))[1:]).exit_code == 0
        assert_same_tensors(f"{released[job.id]['output']}.safetensors", original)
        if job.operation != "bake":
            inputs = [reference.rpartition("/")[2] for reference in job.options["inputs"]]
            assert cli(job.operation, *inputs, "-o", "reused", "--config", original).exit_code == 0
            assert_same_tensors("reused.safetensors", original)


@pytest.mark.parametrize("method", ["components", "delta", "stack"])
def test_an_old_job_keeps_its_method_and_names_where_the_defaults_are_others_now(merge, method):
    fields = {"owner": "ab", "queue": "cpu", "shelf": None, "shared": False, "needs_token": False}
    options = {"output": "mix", "method": method, "names": "auto"}
    job = Job(schema_version=1, operation="merge", options=options, limit_s=1, keep_s=1, **fields)
    root = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q"
    inputs = [lora({root: pair(320, 320, seed=seed)}) for seed in (0, 1)]
    report = merge(*inputs, **job.options | {"output": None}).report
    assert (report.method, report.lora.family, report.lora.names) == (method, "SD1.5", "comfy")
    presets = {"components": "broad_sim_medn_rn_softcb", "delta": "even_mean_rn_softcb"}
    assert report.preset == presets.get(method)
