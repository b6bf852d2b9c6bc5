"""The record in a result's header, and the records of jobs."""

import json
from contextlib import suppress

from engine.errors import StudioError
from engine.jobs import sweeper
from engine.jobs.deployment import Deployment
from engine.jobs.record import Job, Lease, Outcome
from engine.jobs.service import Visitor
from engine.jobs.worker import run_job
from engine.operations.configuration import load_config
from engine.options import tidy_choices
from engine.recipes import Record
from tests.fuzz.mutation import damaged_json, values, write_tensors
from tests.fuzz.support import attempt, inspect_fully
from tests.support import settings_with
from ui.cli.background import manage_jobs
from ui.web.api import _describe
from ui.web.server import open_service

VISITOR = Visitor.of("ada")
RECORDS = [
    Record(operation="merge", options={"config": dict(settings_with())}).model_dump(),
    {
        "schema_version": 1,
        "generator": {},
        "operation": "cwb_lora_merge",
        "source_models": ["a", "b"],
        "effective_cwb_settings": dict(settings_with()),
        "merge_options": {"weights": [1, 2], "strength_for": [{"pattern": "x", "strengths": [1]}]},
    },
]


def test_merge_records(fuzz, tmp_path):
    def case(random):
        tables = {"cwb.merge": random.choice(RECORDS), "ss_tag_frequency": {"set": {"tag": 2}}}
        texts = {k: damaged_json(random, v).decode(errors="replace") for k, v in tables.items()}
        path = write_tensors(tmp_path / "m.safetensors", {"w": values(2, 3)}, texts)
        inspect_fully(path)
        options = load_config(path)
        if settings := options.get("config"):
            stated = json.loads(texts["cwb.merge"])
            stated = stated.get("effective_cwb_settings") or stated["options"]["config"]
            assert settings == type(settings)(**tidy_choices(type(settings), stated))
        attempt("merge", path, path, config=settings, output=tmp_path / "out")

    fuzz(case, 600)


def make_job(number):
    return Job(
        id=f"{number:019x}",
        secret="00ff",
        created=1.5,
        owner=VISITOR.owner,
        operation="merge",
        options={"inputs": ["upload:/0/a", "models:/loras/b"], "output": "mix"},
        queue="cpu",
        shelf="loras",
        shared=False,
        needs_token=False,
        limit_s=60,
        keep_s=None,
    )


def test_job_records(fuzz, tmp_path, monkeypatch):
    """A damaged record stops no worker or sweeper, and hides or deletes no other job."""
    monkeypatch.setenv("CONSENSUS_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr("ui.cli.background.show", lambda _: None)
    service = open_service(Deployment.load(models_dir=tmp_path))
    store, paths, sound, job = service.store, service.paths, make_job(1), make_job(2)
    done = Outcome(state="done", message="Wrote", ended=3.5, shelved={"mix.safetensors": 7})
    store.add(sound)
    store.end(sound.id, done)
    paths.reports(sound).mkdir(parents=True)

    def case(random):
        store.remove(job.id)
        store.add(job)
        paths.folder(job).mkdir(exist_ok=True)
        parts = {"job": job, "beat": Lease(lease_ends=2.5, share=0.5), "outcome": done}
        for name in list(parts)[: random.randint(1, 3)]:
            data = damaged_json(random, parts[name].model_dump(mode="json"))
            if random.random() < 0.5:
                store._records.put_data(f"{job.id}/{name}", data)
        assert sound.id in [_describe(service, status)["id"] for status in service.jobs(VISITOR)]
        manage_jobs([])
        sweeper.mend(store, paths)
        if store.dequeue("cpu") and (status := store.status(job.id)):
            run_job(service.context, store, status.job, lambda *_: done)
        sweeper.expire(store, paths)
        with suppress(StudioError):
            service.cancel(VISITOR, job.id)
        try:
            service.delete(VISITOR, job.id)
        finally:
            assert paths.reports(sound).is_dir()

    fuzz(case, 150)
