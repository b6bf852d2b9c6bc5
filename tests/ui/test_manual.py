"""The commands that the manual shows run as they stand, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, noise
from ui.examples import write_example

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {
    "model_a": (
        "A",
        "model.safetensors",
        "base/model.safetensors",
        "sd15.safetensors",
        "sd15-inpainting.safetensors",
    ),
    "model_b": ("B", "instruct/model.safetensors", "mine.safetensors"),
    "lora_a": ("style.safetensors", "mix.safetensors"),
    "lora_b": ("character.safetensors", "face.safetensors"),
    "embedding": ("long.safetensors", "dog.safetensors"),
    "edit_anything": ("edit_anything.all.safetensors",),
}


def commands_of(page):
    text = page.read_text(encoding="utf-8").replace("\\\n", "").replace(" [C ...]", "")
    return re.findall(r"^    consensus (.+)", text, re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(commands_of, PAGES)], ids=lambda page: page.stem)
def test_commands(page, cli, hub, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "hf_mine")
    for example, names in STAND_INS.items():
        for path in map(Path, names):
            path.parent.mkdir(exist_ok=True)
            shutil.copy(write_example(tmp_path, f"synthetic_{example}.safetensors"), path)
    hub.publish("HuggingFaceTB/SmolLM2-135M", Path("base"))
    hub.publish("HuggingFaceTB/SmolLM2-135M-Instruct", Path("instruct"))
    cli("merge", "style.safetensors", "face.safetensors", "-o", "earlier", "--strength-for", "q=2")
    torch.save({"string_to_param": {"*": noise(2, 768)}}, "cat.pt")
    shutil.copy(tiny.guide, "sofa.mp4")
    shutil.copy(tiny.reference, "cat.png")
    for command in commands_of(page):
        words, _, target = command.partition(" > ")
        extra = ["--overwrite"] * (" -o " in words)
        extra += ["--model", tiny.model, "--lora", tiny.first] * words.startswith("edit")
        done = cli(*shlex.split(words), *extra)
        assert done.exit_code == 0, command
        if target:
            Path(target).write_text(done.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for name, anchor in re.findall(
        r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / name if name else page
        assert target.exists()
        headings = (
            re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            if anchor
            else []
        )
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]
