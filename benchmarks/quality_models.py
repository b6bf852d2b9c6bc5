"""Held-out loss of SmolLM2 after extraction, each dense method and FP8.

Run it as `python -m benchmarks.quality_models`. It downloads two 270 MB models.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import print_heading, print_row
from engine.files.hub import HubClient
from engine.progress import unwatched
from ui.operations import OPERATIONS

_RANKS = (8, 32, 128)
_TOPICS = ("assert", "import", "try", "with")
_TOKENS = 128


def _run(operation: str, output: Path, *inputs: Path, **options: Any) -> Path:
    job = OPERATIONS[operation]
    given = {"inputs": inputs, "output": str(output), "overwrite": True, **options}
    job.plan(job.request_type.model_validate(given), HubClient(), unwatched).run(unwatched)
    return output


def _results(base: Path, tuned: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Each model to measure. Its file is good until the next is asked for."""
    out, lora, baked = (folder / f"{name}.safetensors" for name in ("out", "lora", "baked"))
    yield "Instruct", tuned
    yield "Base", base
    for rank in _RANKS:
        _run("extract", lora, tuned, base=base, rank=rank)
        label = f"`extract --rank {rank}` ({lora.stat().st_size / 1e6:.0f} MB), baked into the base"
        yield label, _run("bake", baked, base, lora)
    for method in ("linear", "slerp"):
        yield f"`{method}` of both", _run("merge", out, tuned, base, method=method)
    half = _run("merge", out, tuned, base=base, method="add-difference", weight=[0.5])
    yield "`add-difference --weight 0.5`", half
    for method in ("ties", "dare", "dare-ties"):
        yield f"`{method}`", _run("merge", out, tuned, base=base, method=method)
    blend = _run("merge", out, tuned, baked, base=base)
    yield f"`cwb --base` of Instruct and its rank-{_RANKS[-1]} extraction", blend
    _run("convert", baked, tuned, save_dtype="fp8")
    label = f"Instruct with `--save-dtype fp8` ({baked.stat().st_size / 1e6:.0f} MB)"
    yield label, _run("convert", out, baked, dequantize=True, save_dtype="fp32")


def _tokens(tokenizer: Any) -> torch.Tensor:
    """Passages of Python's manual: first as plain text, and then as the answers in a chat."""
    passages = [" ".join(topics[topic].split("\n\n", 1)[1].split()) for topic in _TOPICS]
    chats = [[{"role": "user", "content": f"Explain {topic} in Python."}] for topic in _TOPICS]
    questions = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    texts = passages + [q + passage for q, passage in zip(questions, passages, strict=True)]
    return torch.tensor([tokenizer.encode(text)[:_TOKENS] for text in texts])


def main() -> None:
    base, tuned = (
        Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
        for name in ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
    )
    tokens = _tokens(AutoTokenizer.from_pretrained(tuned))
    model: Any = AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)
    print_heading("SmolLM2-135M", ["Model", "Loss on text", "Loss in a chat", "KL from Instruct"])
    reference = None
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        files = base / "model.safetensors", tuned / "model.safetensors"
        for label, path in _results(*files, Path(folder)):
            weights = load_file(path)
            model.load_state_dict(
                weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
            )
            predicted = model(tokens).logits[:, :-1].log_softmax(-1)
            reference = predicted if reference is None else reference
            losses = -predicted.gather(2, tokens[:, 1:, None]).reshape(2, -1).mean(1)
            divergence = (reference.exp() * (reference - predicted)).sum(-1).mean()
            print_row(label, *(f"{value:.3f}" for value in (*losses, divergence)))


if __name__ == "__main__":
    main()
