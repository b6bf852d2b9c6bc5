"""The life of a job, on SQLite and on Redis, with two workers that are processes of their own."""

import json
import os
import pickle
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest

from engine.errors import StudioError
from engine.jobs import sweeper
from engine.jobs.deployment import Deployment
from engine.jobs.record import Job, Lease, Outcome
from engine.jobs.service import Visitor
from tests.engine.jobs.support import ADA, assert_merged, ended
from tests.served import COMMAND
from tests.support import until
from ui.web.server import open_service


@pytest.fixture
def start_worker(tmp_path, store_settings):
    settings = {"data_dir": tmp_path / "data", "cpu_workers": 1, "gpu_workers": 0, "lease_s": 2}
    variables = {f"CONSENSUS_{k.upper()}": str(v) for k, v in (settings | store_settings).items()}
    with ExitStack() as stack:

        def start():
            worker = subprocess.Popen([COMMAND, "worker"], env=os.environ | variables)
            stack.enter_context(worker)
            stack.callback(worker.terminate)
            return worker

        yield start


def test_twenty_visitors_at_once_each_get_their_own_result(
    serve, store_settings, start_worker, upload
):
    service = serve(cpu_workers=0, **store_settings)
    start_worker(), start_worker()
    sent = [(Visitor.of(str(seed)), *upload(service, 10 * seed)) for seed in range(20)]
    with ThreadPoolExecutor(20) as pool:
        jobs = list(pool.map(lambda item: service.submit(item[0], "merge", item[1]), sent))
    for job, (visitor, _, tensors) in zip(jobs, sent, strict=True):
        assert_merged(service, job, tensors)
        assert [status.job for status in service.jobs(visitor)] == [job]


def test_a_killed_worker_fails_its_job_and_loses_no_other(
    serve, store_settings, start_worker, upload, hub, held
):
    service, first = serve(cpu_workers=0, **store_settings), start_worker()
    options, tensors = upload(service)
    assert_merged(service, earlier := service.submit(ADA, "merge", options), tensors)
    running = service.submit(ADA, "merge", held)
    until(lambda: hub.downloads)
    waiting = [service.submit(ADA, "merge", options) for _ in range(2)]
    assert list(map(service.position, waiting)) == [1, 2]
    [child] = psutil.Process(first.pid).children()
    first.kill()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    start_worker(), start_worker()
    assert "its worker was killed" in ended(service, running).ending.message
    for job in (earlier, *waiting):
        assert_merged(service, job, tensors)
    hub.gate.set()
    assert_merged(service, service.again(ADA, running.id), tensors)


def test_cancelling_and_a_killed_child(serve, store_settings, start_worker, upload, hub, held):
    service, worker = serve(cpu_workers=0, **store_settings), start_worker()
    options, tensors = upload(service)
    cancelled, killed, waiting = (service.submit(ADA, "merge", o) for o in (held, held, options))
    until(lambda: hub.downloads)
    with pytest.raises(StudioError, match="Cancel it first"):
        service.delete(ADA, cancelled.id)
    for job in (waiting, cancelled):
        service.cancel(ADA, job.id)
        assert ended(service, job).state == "cancelled"
    until(lambda: len(hub.downloads) == 2)
    psutil.Process(worker.pid).children()[0].kill()
    assert "killed, probably because memory ran out" in ended(service, killed).ending.message
    assert not any(service.paths.results(status) for status in service.jobs(ADA))
    assert_merged(service, service.again(ADA, waiting.id), tensors)


def test_a_job_that_was_taken_but_never_claimed_is_queued_again(serve, store_settings, upload):
    service = serve(cpu_workers=0, **store_settings)
    job, store = service.submit(ADA, "merge", upload(service)[0]), service.store
    assert "No worker takes CPU jobs" in service.notice("cpu")
    assert store.dequeue("cpu") == job.id
    sweeper.mend(store, service.paths)
    assert store.enqueued() == {job.id}
    assert [store.claim(job.id, Lease(lease_ends=1e12)) for _ in range(2)] == [True, False]


def test_a_job_is_stopped_at_the_time_limit(serve, held):
    service = serve(max_minutes=0.01)
    status = ended(service, service.submit(ADA, "merge", held))
    assert (status.state, status.ending.message[:27]) == ("failed", "Stopped at the limit of 1 s")


def test_stopping_interrupts_the_running_job_and_keeps_the_waiting(tmp_path, upload, hub, held):
    service = open_service(
        Deployment.load(data_dir=tmp_path / "data", cpu_workers=1, gpu_workers=0)
    )
    handler = signal.getsignal(signal.SIGINT)
    with service.running():
        assert signal.getsignal(signal.SIGINT) is handler
        running = service.submit(replace(ADA, token="hf_ada"), "merge", held)
        until(lambda: hub.downloads)
        waiting = service.submit(ADA, "merge", upload(service)[0])  # in the other lane
    assert "its worker was stopped" in service.status(ADA, running.id).ending.message
    assert service.store.enqueued() == {waiting.id}


def test_what_is_no_id_in_a_queue_is_dropped_and_not_unpickled(serve, upload, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    service = serve()
    service.store._lanes["cpu"].enqueue(pickle.dumps(Marker()))
    options, tensors = upload(service)
    assert_merged(service, service.submit(ADA, "merge", options), tensors)
    assert service.store.enqueued() == set()
    assert not (tmp_path / "unpickled").exists()


def test_a_store_that_does_not_answer_is_named(serve, redis_url):
    with pytest.raises(StudioError, match=r"job store does not answer \(Redis: ResponseError"):
        serve(redis_url=redis_url.replace("/0", "/999"))


def test_version_1_of_the_record_opens_whole():
    stored = {
        Job: '{"schema_version":1,"id":"65797a1b2c3d4aabbcc","secret":"00ff","created":1.5,'
        '"owner":"ab","operation":"merge","options":{"inputs":["upload:/0/a"],"output":"mix"},'
        '"queue":"cpu","shelf":"loras","shared":false,"needs_token":false,"limit_s":60.0,'
        '"keep_s":null}',
        Lease: '{"lease_ends":2.5,"text":"Working","share":0.5}',
        Outcome: '{"state":"done","message":"Wrote","ended":3.5,"shelved":{"mix.safetensors":7}}',
    }
    for model, text in stored.items():
        expected = json.loads(text)
        if model is Job:
            expected["schema_version"], expected["options"]["method"] = 2, "cwb"
        assert model.model_validate_json(text).model_dump() == expected
