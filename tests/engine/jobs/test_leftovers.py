"""What kills leave behind is cleared, and results are not."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from engine.jobs import sweeper
from engine.jobs.child import Child
from engine.jobs.record import Lease
from tests.engine.jobs.support import ADA
from tests.support import until

LITTER = """
import tempfile
from engine.jobs.child import serve
serve({"make": lambda *_: tempfile.mkdtemp()})
"""


@pytest.mark.parametrize("victim", ["child", "parent"])
def test_temporary_files_go_with_either_process(tmp_path, monkeypatch, victim):
    (tmp_path / "litter.py").write_text(LITTER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    child = Child("litter")
    folder = Path(child.call("make", None, lambda *_: None))
    assert folder.is_dir()
    if victim == "parent":
        child._process.stdin.close()
        until(lambda: not folder.exists())
    child.close()
    assert not folder.exists()


def test_the_stages_of_an_interrupted_job_are_cleared_at_once(serve, upload):
    service = serve(cpu_workers=0)
    job, paths = service.submit(ADA, "merge", upload(service)[0]), service.paths
    for folder in (paths.result_root(job), paths.reports(job)):
        (folder / f".consensus-{'0' * 16}.partial/tree").mkdir(parents=True)
    service.store.claim(job.id, Lease(lease_ends=time.time() - 1))
    sweeper.mend(service.store, paths)
    until(lambda: not list(paths.folder(job).glob("*/.*")))


def test_a_folder_without_a_record_is_cleared_unless_it_holds_a_result(serve, upload):
    service = serve(cpu_workers=0)
    job, jobs = service.submit(ADA, "merge", upload(service)[0]), service.paths.jobs
    for name in ("unborn/inputs", "forgotten/inputs", "forgotten/result", "arriving/inputs"):
        (jobs / name).mkdir(parents=True)
    for name in ("unborn", "forgotten", job.id):
        os.utime(jobs / name, (1, 1))
    sweeper.expire(service.store, service.paths)
    assert {folder.name for folder in jobs.iterdir()} == {"forgotten", "arriving", job.id}
