"""Nothing is lost, and nothing half-written has a final name."""

import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from engine.errors import StudioError
from engine.execution.executor import execute
from engine.files.publish import write_file
from tests.served import COMMAND
from tests.support import relatives

A, B = ({"w": tensor} for tensor in relatives(2, 4, 6))


def test_the_suffix_and_folders_are_added(merge, tmp_path):
    assert merge(A, B, output=tmp_path / "é ü/v1.5").path == tmp_path / "é ü/v1.5.safetensors"
    assert [path.name for path in (tmp_path / "é ü").iterdir()] == ["v1.5.safetensors"]


def test_an_output_needs_overwrite_and_an_input_is_never_replaced(merge, plan, save, tmp_path):
    first, earlier = save(A), save(B)
    with pytest.raises(StudioError, match=r"exists already.*--overwrite"):
        plan(first, B, output=earlier)
    assert merge(first, B, output=earlier, overwrite=True).report.blended_share == 1
    (tmp_path / "alias.safetensors").hardlink_to(first)
    with pytest.raises(StudioError, match="is an input"):
        plan(first, B, B, weight=[0, 1, 1], output=tmp_path / "alias", overwrite=True)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("in0.safetensors/x", "is a file, not a folder"),
        ("x" * 300, "too long"),
        ("x/", "is a folder"),
    ],
)
def test_impossible_outputs_are_refused_when_planning(plan, tmp_path, output, cause):
    with pytest.raises(StudioError, match=cause):
        plan(A, B, output=f"{tmp_path}/{output}")


def test_too_little_disk_is_refused_when_planning(plan, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(
        StudioError, match=r"out0.safetensors: needs .*, but the disk has 100 bytes free"
    ):
        plan(A, B)


def test_a_file_that_appears_meanwhile_is_not_replaced(plan):
    planned = plan(A, B)
    with pytest.raises(StudioError, match="exists already"):
        execute(planned, lambda _: planned.destination.path.write_text("theirs"))
    assert planned.destination.path.read_text() == "theirs"


def test_a_second_job_for_one_name_is_refused_and_others_go_ahead(plan, merge, tmp_path):
    first, second = (plan(A, B, output=tmp_path / "m") for _ in range(2))
    with first.destination.staged() as parts:
        with pytest.raises(StudioError, match="another job is writing it"):
            execute(second)
        merge(A, B)
        assert all(part.exists() for part in parts.values())


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_stopping_a_merge_leaves_the_earlier_output(merge, save, tmp_path, name):
    folder = tmp_path / "results"
    output = merge(A, B, output=folder / "m").path
    earlier, many = output.read_bytes(), save({f"{i}.w": A["w"] for i in range(3000)})
    # Collecting garbage before each of so many layers keeps the merge busy for a minute.
    arguments = [COMMAND, "merge", many, many, "-o", output, "--overwrite", "--force-clear-cache"]
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        while process.poll() is None and not list(folder.glob(".*/*.part")):
            time.sleep(0.05)
        time.sleep(0.5)
        process.send_signal(getattr(signal, name))
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode != 0
    assert output.read_bytes() == earlier
    assert list(folder.rglob("*.safetensors")) == [output]
    if name == "SIGKILL":
        merge(A, B, output=folder / "next").path.unlink()
    assert list(folder.iterdir()) == [output]


def test_many_jobs_write_to_one_folder_at_once(tmp_path):
    def write(name):
        for turn in range(30):
            write_file(tmp_path / name, [bytes([turn])], overwrite=True)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, "abcdef"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(
        "abcdef", bytes([29])
    )
