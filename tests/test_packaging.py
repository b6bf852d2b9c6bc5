"""What the wheel holds, and which of the repository's folders may import which."""

import re
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.support import ROOT

READ_RESOURCES = """
from engine import resources
from engine.methods.cwb.settings import load_menu
from engine.reports.render import fill
from ui.manual import PAGES, read_page

assert load_menu("dense") and all(map(read_page, PAGES))
assert "Hello" in fill("note.html", text="Hello", tone="hint")
print(resources.DOCS)
"""


def unpacked_wheel(folder, version):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=[version])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def packages_in(site):
    return {path.name for path in site.iterdir() if path.suffix != ".dist-info"}


def test_the_wheel_installs_only_our_packages_with_their_resources(tmp_path):
    site = unpacked_wheel(tmp_path, "standard")
    assert packages_in(site) == {"editanything", "engine", "ui"}
    command = [sys.executable, "-E", "-c", READ_RESOURCES]
    done = subprocess.run(command, cwd=site, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == str(site / "engine/bundled/docs"), done.stderr


def test_an_editable_install_only_points_to_the_checkout(tmp_path):
    site = unpacked_wheel(tmp_path, "editable")
    [pointer] = packages_in(site)
    assert (site / pointer).read_text().split() == [str(ROOT.resolve())]


def test_tests_import_nothing_from_the_benchmarks():
    statement = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    files = (ROOT / "tests").rglob("*.py")
    assert [path.name for path in files if statement.search(path.read_text("utf-8"))] == []
