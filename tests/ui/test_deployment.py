"""The app's form, and the files that deploy it."""

import re
import subprocess
import sys
from pathlib import Path

import gradio
import pytest

from engine.jobs.deployment import Deployment
from tests.support import ROOT
from ui.operations import OPERATIONS
from ui.web import operation_tab
from ui.web.server import build, open_service


def test_every_option_has_a_control(tmp_path, monkeypatch):
    forms, make = [], operation_tab.Form
    monkeypatch.setattr(operation_tab, "Form", lambda model: forms.append(make(model)) or forms[-1])
    build(open_service(Deployment.load(data_dir=tmp_path, models_dir=tmp_path)))
    lacking = {
        form.model.__name__: form.model.option_fields().keys() - form.names for form in forms
    }
    # A video is kept with its job, where there is nothing to overwrite.
    assert {name: fields for name, fields in lacking.items() if fields} == {
        "EditRequest": {"overwrite"},
        "MergeRequest": {"take", "ratio"},
    }
    assert len(forms) == 5


def test_the_manual_has_every_setting():
    manual = (ROOT / "docs/deployment.md").read_text()
    own = [name for name, field in Deployment.model_fields.items() if not field.validation_alias]
    for operation in OPERATIONS.values():
        own += [name.removeprefix("CONSENSUS_") for name in operation.default_settings.values()]
    assert [name for name in own if f"`{name.upper()}`" not in manual] == []


def test_the_readme_is_a_spaces_card():
    front = (ROOT / "README.md").read_text().split("---\n")[1]
    fields = dict(re.findall(r'(\w+): "?([^"\n]+)', front))
    assert (fields["sdk"], fields["sdk_version"]) == ("gradio", gradio.__version__)
    assert (fields["python_version"], fields["app_file"]) == ("3.12", "app.py")


@pytest.mark.skipif(sys.platform != "linux", reason="hadolint is installed on Linux only")
def test_the_dockerfile_passes_its_linter():
    linter = Path(sys.executable).with_name("hadolint")
    assert subprocess.run([linter, ROOT / "Dockerfile"], check=False).returncode == 0
    assert (
        re.search(r"torch==[\d.]+", (ROOT / "Dockerfile").read_text())[0]
        in (ROOT / "requirements.txt").read_text()
    )
