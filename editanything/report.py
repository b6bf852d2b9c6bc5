"""The report of an edit: every setting that was used."""

from typing import Literal

from pydantic import BaseModel

from editanything.clip import Clip
from editanything.keys import Build
from editanything.placement import Placement
from editanything.sampling import Sampling
from engine.reports.report import JobReport
from engine.reports.section import Document, Section, settings_section
from engine.units import count_of


class Sources(BaseModel):
    """Names, never paths."""

    guide: str
    reference: str | None
    model: str
    lora: str
    module: str | None


class EditReport(JobReport):
    """`tiles` are (first, end) latent frames. `reused` is what an earlier job left loaded."""

    kind: Literal["edit"] = "edit"
    output: str
    sources: Sources
    build: Build | None
    prompt: str
    negative_prompt: str
    seed: int
    clip: Clip
    sound: bool
    resize_mode: str
    sampling: Sampling
    sigmas: list[float]
    knobs: dict[str, float | bool | str]
    device: str
    dtype: str
    placement: Placement
    tiles: list[tuple[int, int]]
    reused: tuple[str, ...] = ()


def describe_edit(report: EditReport) -> Document:
    clip, sampling, placement = report.clip, report.sampling, report.placement
    sound = "with the guide's sound" if report.sound else "silent"
    length = f"{count_of(clip.frames, 'frame')} at {clip.frame_rate:.4g} a second"
    what = f"{clip.width}x{clip.height}, {length}, {sound}"
    verb = report.wrote(report.output)
    inputs = {**report.sources.model_dump(), "build": report.build or "a plain LoRA"}
    inputs |= {"prompt": report.prompt, "negative_prompt": report.negative_prompt}
    if report.sources.reference:
        inputs["resize_mode"] = report.resize_mode
    run = {"seed": report.seed, **sampling.model_dump(), "passes in a step": sampling.passes}
    run["sigmas"] = " ".join(f"{sigma:.4g}" for sigma in report.sigmas)
    machine = {
        "device": report.device,
        "weights": "FP8" if placement.storage == "fp8" else report.dtype,
        "blocks in main memory": placement.offloaded_blocks,
        "tiles, in frames": " ".join(f"{8 * a}-{8 * b - 8}" for a, b in report.tiles),
        "reused": ", ".join(report.reused) or "nothing",
    }
    overview: list[Section] = [
        settings_section("Inputs", {name: value for name, value in inputs.items() if value}),
        settings_section("Sampling", run),
        settings_section("Knobs", report.knobs),
        settings_section("Machine", machine),
    ]
    return Document("Edit report", f"{verb}: {what}.", report, overview)
