"""A kill or a full disk at each step of publication, and names on other systems."""

import errno
import os
import shutil
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from engine.errors import StudioError
from engine.files.publish import Destination, clear_abandoned, write_file

NAMES = ("m/model_index.json", "m/part/b.safetensors", "m/part/config.json")
LAYOUTS = {"file": (["m"], b"old"), "folder": (NAMES, b"old"), "new folder": (NAMES, None)}
_NEED_ROOM = {"mkdir", "write", "truncate", "posix_fallocate", "fsync", "rename", "replace"}
_CHANGE_THE_DISK = {*_NEED_ROOM, "open", "unlink", "rmdir"}


def publish(folder, names, content):
    destination = Destination(folder / "m", {folder / name: 3 for name in names}, overwrite=True)
    with destination.staged() as parts:
        for part in parts.values():
            part.write_bytes(content)
        destination.publish(parts)


def contents(folder, names):
    return {(folder / name).read_bytes() if (folder / name).exists() else None for name in names}


@contextmanager
def before_each(calls, action):
    def profile(_, event, function):
        owner = getattr(function, "__self__", None)
        if event == "c_call" and function.__name__ in calls and not isinstance(owner, str):
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.fixture(params=LAYOUTS)
def layout(request, tmp_path):
    """A folder, the files to publish there, and what they hold already."""
    names, earlier = LAYOUTS[request.param]
    (folder := tmp_path / "results").mkdir()
    if earlier:
        publish(folder, names, earlier)
    return folder, names, earlier


@pytest.mark.skipif(sys.platform == "win32", reason="copies a locked file")
def test_a_kill_at_any_step_leaves_whole_files_and_the_next_job_clears_up(layout, tmp_path):
    (folder, names, earlier), numbers = layout, count()
    has_notes = earlier and len(names) > 1
    if has_notes:
        (folder / "m/notes.txt").write_text("mine")
    with before_each(
        _CHANGE_THE_DISK, lambda: shutil.copytree(folder, tmp_path / f"kill{next(numbers)}")
    ):
        publish(folder, names, b"new")
    assert next(numbers) > 10
    for left in tmp_path.glob("kill*"):
        found = contents(left, names)
        assert not found >= {b"old", b"new"}
        # What loaders look for first is there only when all the rest is.
        assert len(found) == 1 or not (left / names[0]).exists()
        for place in (left, left / "m"):
            clear_abandoned(place)
        assert contents(left, names) in ({earlier}, {b"new"})
        assert not has_notes or (left / "m/notes.txt").read_text() == "mine"
        publish(left, names, b"end")
        assert contents(left, names) == {b"end"}
        assert not list(left.rglob(".*"))


def test_a_disk_that_fills_at_any_step_is_a_message_and_loses_nothing(layout):
    folder, names, earlier = layout
    for step in count():
        calls = count()

        def fill(step=step, calls=calls):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with suppress(StudioError), before_each(_NEED_ROOM, fill):
            publish(folder, names, b"new")
        assert contents(folder, names) in ({earlier}, {b"new"})
        assert not list(folder.rglob(".*"))
        if next(calls) <= step:
            break
    assert contents(folder, names) == {b"new"}


def test_room_that_a_killed_job_holds_is_taken_back_but_not_in_a_dry_run(tmp_path, monkeypatch):
    (left := tmp_path / f".consensus-{'0' * 16}.partial/0.part").parent.mkdir()
    left.write_bytes(b"half")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=0 if left.exists() else 4)
    )
    path = tmp_path / "new/m"
    Destination(path, {path: 3}, overwrite=False).check()
    assert set(tmp_path.rglob("*")) == {left, left.parent}
    write_file(path, [b"new"], overwrite=False)
    assert set(tmp_path.rglob("*")) == {path, path.parent}


def test_a_file_that_is_open_leaves_the_earlier_folder_whole(tmp_path, monkeypatch):
    def replace(source, target, real=Path.replace):
        if source.name == "b.safetensors":
            raise PermissionError(errno.EACCES, "Access is denied")
        real(source, target)

    publish(tmp_path, NAMES, b"old")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(StudioError, match=r"part/b\.safetensors: cannot be replaced"):
        publish(tmp_path, NAMES, b"new")
    assert contents(tmp_path, NAMES) == {b"old"}


@pytest.mark.parametrize("other", ["MIXÉ", "mixe\u0301"])
def test_names_that_some_disks_take_for_one_are_not_written_at_once(tmp_path, other):
    with (
        Destination(tmp_path / "mixé", {tmp_path / "mixé": 3}, overwrite=True).staged(),
        pytest.raises(StudioError, match="another job"),
    ):
        write_file(tmp_path / other, [b"new"], overwrite=True)


def test_a_folder_is_not_written_at_once_under_two_spellings(tmp_path):
    (tmp_path / "m/part").mkdir(parents=True)
    first, second = (
        Destination(p, {p / "w": 3}, True) for p in (tmp_path / "m", tmp_path / "m/part/..")
    )
    with first.staged(), pytest.raises(StudioError, match="another job"), second.staged():
        pass


@pytest.mark.parametrize("name", ["a:b", "what?", "con.txt", "NUL", "end./m", "end /m"])
def test_names_that_windows_lacks_are_refused_there_before_any_work(tmp_path, monkeypatch, name):
    monkeypatch.setattr("engine.files.publish._ON_WINDOWS", True)
    with pytest.raises(StudioError, match="Windows allows no"):
        Destination(tmp_path / name, {tmp_path / name: 3}, overwrite=False).check()
    write_file(tmp_path / "Console é/../.null.1", [b"new"], overwrite=False)


def test_an_output_that_another_program_has_open_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    publish(tmp_path, ["m"], b"old")
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(StudioError, match="Close the program that has it open"):
        publish(tmp_path, ["m"], b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_disk_that_cannot_reserve_room_is_written_all_the_same(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    publish(tmp_path, ["m"], b"new")
    assert contents(tmp_path, ["m"]) == {b"new"}
