"""Runs edits, and keeps what the next one may need again."""

import gc
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import diffusers
import torch
import transformers
from torch import Tensor

from editanything.media.guide import read_frames
from editanything.media.images import load_reference
from editanything.media.mp4 import write_mp4
from editanything.plan import EditPlan
from editanything.runtime.autoencoder import Autoencoder, crossfade
from editanything.runtime.loading import DTYPES, load_transformer, move_blocks
from editanything.runtime.pipeline import Condition, TilePipeline
from editanything.runtime.steering import Module, load_module
from editanything.runtime.text import TextEncoder
from editanything.runtime.transformer import VideoTransformer
from engine.errors import StudioError, reading
from engine.files.model import Model
from engine.files.source import Location, input_path
from engine.progress import Progress, Watcher

T = TypeVar("T")


@dataclass
class Notes:
    """What only running an edit shows."""

    reused: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _identity(location: Location) -> Hashable:
    """The same for every hard link to a file, as long as nothing writes to it."""
    path = input_path(location)
    assert isinstance(path, Path)
    with reading(path):
        status = path.stat()
    return status.st_dev, status.st_ino or path.resolve(), status.st_size, status.st_mtime_ns


def _identities(model: Model) -> Hashable:
    return tuple(_identity(header.path) for header in model.headers)


class Editor:
    """Each slot holds one thing, under a key that names all that it was made from."""

    def __init__(self) -> None:
        self._slots: dict[str, tuple[Hashable, Any]] = {}
        self._notes = Notes()

    def edit(self, plan: EditPlan, path: Path, watch: Watcher) -> Notes:
        """Write the result to `path`."""
        self._notes, clip = Notes(), plan.report.clip
        try:
            with torch.inference_mode():
                latent = self.generate(plan, watch)
                frames = self._autoencoder(plan).decode(
                    latent, plan.report.placement.vae_tile, watch
                )
                write_mp4(path, frames, (clip.width, clip.height), clip.frames, plan.guide)
        except torch.OutOfMemoryError:
            self._slots.clear()
            raise StudioError(
                f"{plan.machine.name} ran out of memory. Close what else uses it, or try "
                "--storage fp8, --offload all, --tile-frames 80 or a smaller size."
            ) from None
        return self._notes

    def generate(self, plan: EditPlan, watch: Watcher) -> Tensor:
        """The latent of the whole clip."""
        knobs, report = plan.knobs, plan.report
        self._make_room(plan)
        texts = self._texts(plan, watch)
        guide, reference = self._latents(plan, watch)
        module = self._module(plan)
        pipeline = TilePipeline.of(self._transformer(plan, watch), self._autoencoder(plan).vae)
        size, steps = (report.clip.width, report.clip.height), count()
        total = report.sampling.steps * len(report.tiles)

        def on_step() -> None:
            watch(Progress("Generating", next(steps), total, "steps"))

        def tiles() -> Iterator[Tensor]:
            for start, stop in report.tiles:
                conditions = [Condition(guide[:, :, start:stop], knobs.guide_strength)]
                if reference is not None:
                    offset = knobs.ref_temporal_offset
                    conditions.insert(0, Condition(reference, knobs.ref_strength, offset))
                steering = pipeline.steering_for(conditions, size, report.sampling)
                if reference is not None:
                    module.steer(steering, reference, knobs)
                yield pipeline.denoise(
                    conditions,
                    steering,
                    texts,
                    report.sampling,
                    size=size,
                    frame_rate=report.clip.frame_rate,
                    seed=report.seed + start,
                    on_step=on_step,
                )

        on_step()
        overlap = report.tiles[0][1] - report.tiles[1][0] if len(report.tiles) > 1 else 0
        return torch.cat(list(crossfade(tiles(), overlap)), 2)

    def _keep(self, slot: str, key: Hashable, make: Callable[[], T], *, tell: bool = True) -> T:
        if self._holds(slot, key):
            self._notes.reused += [slot] * tell
        else:
            self._slots[slot] = key, make()
        kept: T = self._slots[slot][1]
        return kept

    def _holds(self, slot: str, key: Hashable) -> bool:
        """Whatever else the slot holds is let go, so that two models are never in memory."""
        if slot in self._slots and self._slots[slot][0] != key:
            del self._slots[slot]
            gc.collect()
            torch.cuda.empty_cache()
        return slot in self._slots

    def _model_key(self, plan: EditPlan) -> Hashable:
        return _identities(plan.base.model), plan.machine.device

    def _transformer_key(self, plan: EditPlan) -> Hashable:
        """A change of LoRA or strength loads the weights again: unfusing would leave a residue."""
        scales = tuple(p.scale for patches in plan.adapters.changes.values() for p in patches)
        lora = _identities(plan.adapters.lora), scales, plan.knobs.strength_model
        return self._model_key(plan), lora, plan.report.placement.storage

    def _make_room(self, plan: EditPlan) -> None:
        if self._holds("model", self._transformer_key(plan)):
            offloaded = plan.report.placement.offloaded_blocks
            move_blocks(self._slots["model"][1], offloaded, plan.machine.device)

    def _transformer(self, plan: EditPlan, watch: Watcher) -> VideoTransformer:
        changes, strength = plan.adapters.changes, plan.knobs.strength_model
        placement, device = plan.report.placement, plan.machine.device
        return self._keep(
            "model",
            self._transformer_key(plan),
            lambda: load_transformer(plan.base, changes, strength, placement, device, watch),
        )

    def _module(self, plan: EditPlan) -> Module:
        files = plan.adapters.module and _identities(plan.adapters.module)
        key = self._model_key(plan), files, plan.ref_blocks, plan.knobs.ref_attn_lora_strength
        return self._keep("module", key, lambda: load_module(plan), tell=False)

    def _autoencoder(self, plan: EditPlan) -> Autoencoder:
        where = plan.base.folder / "vae", plan.machine.device, DTYPES[plan.report.dtype]
        return self._keep("VAE", self._model_key(plan), lambda: Autoencoder(*where), tell=False)

    def _texts(self, plan: EditPlan, watch: Watcher) -> list[Tensor]:
        watch(Progress("Reading the prompt"))
        report = plan.report
        where = plan.base.folder, plan.machine.device, DTYPES[report.dtype]
        encoder = self._keep("text", self._model_key(plan), lambda: TextEncoder(*where), tell=False)
        prompts = [report.prompt, *[report.negative_prompt] * (report.sampling.guidance_scale > 1)]
        if all(prompt in encoder.known for prompt in prompts):
            self._notes.reused.append("prompt")
        if max(map(encoder.count_tokens, prompts)) > encoder.most_tokens:
            self._notes.warnings.append(
                f"The model reads {encoder.most_tokens} tokens of a prompt."
            )
        return encoder.encode(prompts, keep=report.placement.keeps_text)

    def _latents(self, plan: EditPlan, watch: Watcher) -> tuple[Tensor, Tensor | None]:
        clip, request, tile = plan.report.clip, plan.request, plan.report.placement.vae_tile
        size = clip.width // plan.adapters.downscale, clip.height // plan.adapters.downscale
        encode, common = self._autoencoder(plan).encode, (self._model_key(plan), size)
        guide = self._keep(
            "guide",
            (common, _identity(request.guide), clip.frames, clip.frame_rate, tile),
            lambda: encode(read_frames(plan.guide, *size, clip.frames, watch), tile, watch),
        )
        if (picture := request.reference) is None:
            return guide, None
        return guide, self._keep(
            "reference",
            (common, _identity(picture), request.resize_mode),
            lambda: encode(
                load_reference(input_path(picture), *size, request.resize_mode)[None], 1, watch
            ),
        )


@cache
def shared_editor() -> Editor:
    """This process's editor. A worker's next job finds the model loaded."""
    libraries: tuple[Any, ...] = diffusers, transformers
    for library in libraries:
        library.utils.logging.disable_progress_bar()
    return Editor()
