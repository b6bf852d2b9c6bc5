"""Makes two edits in this process, and prints their times and its peak memory as JSON."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from benchmarks.contenders import peak_mb
from editanything.keys import in_module
from editanything.media.guide import open_guide, read_frames
from editanything.media.images import load_reference
from editanything.media.mp4 import write_mp4
from editanything.plan import plan_edit
from editanything.request import MAX_FRAMES, EditRequest
from editanything.runtime.editor import shared_editor
from editanything.sampling import RECIPES
from editanything.task import EditTask
from engine.progress import unwatched
from tests.ltx import diffusers

_PROMPT = "Add a grey cat asleep on the left armrest of the sofa"


def ours(folder: Path) -> Callable[[int], object]:
    def edit(seed: int) -> object:
        request = EditRequest(
            guide=folder / "guide.mp4",
            reference=folder / "reference.png",
            model=folder / "model",
            lora=folder / "lora.safetensors",
            prompt=_PROMPT,
            seed=seed,
            output=str(folder / f"ours{seed}"),
        )
        return EditTask(plan_edit(request)).run(unwatched)

    return edit


def stock(folder: Path) -> Callable[[int], object]:
    """One pass a step, as ours has. The LoRA is live, and the module's work is left out."""
    pipe = diffusers.LTX2InContextPipeline.from_pretrained(folder / "model", dtype=torch.bfloat16)
    weights = load_file(folder / "lora.safetensors")
    pipe.load_lora_weights({name: t for name, t in weights.items() if not in_module(name)})
    pipe.to("cuda" if torch.cuda.is_available() else "cpu").set_progress_bar_config(disable=True)
    condition = sys.modules[type(pipe).__module__].LTX2ReferenceCondition
    off: dict[str, Any] = dict.fromkeys(("guidance_scale", "modality_scale"), 1)
    off |= dict.fromkeys(("stg_scale", "guidance_rescale"), 0)
    off |= {f"audio_{name}": value for name, value in off.items()}

    def edit(seed: int) -> None:
        guide = open_guide(folder / "guide.mp4", MAX_FRAMES)
        size = guide.width, guide.height
        frames = read_frames(guide, *size, guide.frames, unwatched).astype("f4") / 255
        picture = load_reference(folder / "reference.png", *size, "pad_to_fit")
        result = pipe(
            _PROMPT,
            reference_conditions=[condition(picture), condition(frames)],
            width=guide.width,
            height=guide.height,
            num_frames=guide.frames,
            sigmas=RECIPES["distilled"].sigmas(),
            generator=torch.Generator().manual_seed(seed),
            max_sequence_length=pipe.tokenizer.model_max_length,
            output_type="np",
            **off,
        )
        pixels = (result.frames * 255).astype("u1")
        write_mp4(folder / f"stock{seed}.mp4", pixels, size, guide.frames, guide)

    return edit


def main() -> None:
    shared_editor()
    started = time.perf_counter()
    edit = {"ours": ours, "stock": stock}[sys.argv[1]](Path(sys.argv[2]))
    edit(0)
    between = time.perf_counter()
    edit(1)
    times = {"first_s": between - started, "repeat_s": time.perf_counter() - between}
    card = torch.cuda.max_memory_allocated() / 1e6 if torch.cuda.is_available() else 0
    print("\n" + json.dumps({**times, "peak_mb": peak_mb(), "card_mb": card}))


if __name__ == "__main__":
    main()
