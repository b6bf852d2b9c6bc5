"""Training small LoRAs on a language model, and measuring its loss under any LoRA."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

RANK = 8
_MODEL = "distilbert/distilgpt2"
_LAYERS = ("attn.c_attn", "attn.c_proj")
_BLOCK, _HELD_OUT_BLOCKS = 64, 8
_STEPS, _BATCH, _RATE = 40, 4, 5e-3

Factors = dict[str, tuple[Tensor, Tensor]]  # A and B by layer; the change is B A


def pair_up(tensors: dict[str, Tensor]) -> Factors:
    """The factors in a PEFT state dict whose alpha is its rank."""
    return {
        name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"): (
            down,
            tensors[name.replace("lora_A", "lora_B")],
        )
        for name, down in tensors.items()
        if "lora_A" in name
    }


def read_factors(folder: Path) -> Factors:
    return pair_up(load_file(folder / "adapter_model.safetensors"))


def load_base() -> Any:
    # The activation is the model's own gelu_new, in one kernel.
    model: Any = AutoModelForCausalLM.from_pretrained(
        _MODEL, dtype=torch.float32, activation_function="gelu_pytorch_tanh"
    )
    return model.eval().requires_grad_(False)


def _add_change(down: Tensor, up: Tensor, _: object, inputs: tuple[Tensor], out: Tensor) -> Tensor:
    return out + inputs[0] @ down.T @ up.T


@dataclass(frozen=True)
class Trained:
    """One LoRA, with the text that it has not seen and the loss there without and with it."""

    text: str
    folder: Path
    held_out: Tensor
    base_loss: float
    own_loss: float


class LanguageModel:
    """distilgpt2, predicting only among the tokens that occur in `texts`.

    The whole vocabulary would take half of the time. Trained LoRAs are kept in `cache`, by their
    data and recipe.
    """

    def __init__(self, cache: Path, texts: Mapping[str, str]) -> None:
        self._cache = cache
        self._model = load_base()
        tokenizer = AutoTokenizer.from_pretrained(_MODEL)
        self._tokens = {
            name: torch.tensor(tokenizer(text, verbose=False)["input_ids"])
            for name, text in texts.items()
        }
        self._vocabulary = torch.unique(torch.cat(list(self._tokens.values())))
        self._words = self._model.lm_head.weight[self._vocabulary]

    def _loss(self, model: Any, blocks: Tensor) -> Tensor:
        hidden = model.transformer(blocks[:, :-1], use_cache=False).last_hidden_state
        targets = torch.searchsorted(self._vocabulary, blocks[:, 1:].flatten())
        return torch.nn.functional.cross_entropy(hidden.flatten(0, 1) @ self._words.T, targets)

    def learn(self, name: str, seed: int) -> Trained:
        """The seed sets the split, the order of the batches and the LoRA's starting point."""
        tokens = self._tokens[name]
        recipe = _MODEL, RANK, _LAYERS, _BLOCK, _HELD_OUT_BLOCKS, _STEPS, _BATCH, _RATE
        data = tokens.tolist(), self._vocabulary.tolist()
        digest = hashlib.sha256(repr((recipe, data, seed)).encode()).hexdigest()[:8]
        torch.manual_seed(int(digest, 16))  # no two LoRAs start from the same A
        blocks = tokens.unfold(0, _BLOCK + 1, _BLOCK + 1)
        blocks = blocks[torch.randperm(len(blocks))]
        held_out, folder = blocks[:_HELD_OUT_BLOCKS], self._cache / f"{name}-{seed}-{digest}"
        if not (folder / "adapter_config.json").exists():
            self._train(blocks[_HELD_OUT_BLOCKS:], folder)
        own_loss = self.loss(read_factors(folder), held_out)
        return Trained(name, folder, held_out, self.loss({}, held_out), own_loss)

    def _train(self, blocks: Tensor, folder: Path) -> None:
        config = LoraConfig(
            r=RANK, lora_alpha=RANK, target_modules=list(_LAYERS), fan_in_fan_out=True
        )
        model = get_peft_model(copy.deepcopy(self._model), config)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], _RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, _STEPS)
        for batch in torch.arange(_STEPS * _BATCH).view(_STEPS, _BATCH) % len(blocks):
            torch.autograd.backward(self._loss(model, blocks[batch]))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.save_pretrained(str(folder), save_embedding_layers=False)

    def loss(self, factors: Factors, blocks: Tensor) -> float:
        """Under the LoRA with these factors. Each loss is measured once, and kept in the cache."""
        tensors = [self._vocabulary, blocks, *chain.from_iterable(factors.values())]
        digest = hashlib.sha256(repr((_MODEL, list(factors))).encode())
        for tensor in tensors:
            digest.update(tensor.detach().numpy().tobytes())
        path = self._cache / f"loss-{digest.hexdigest()[:16]}"
        if not path.exists():
            path.write_text(repr(self._measure(factors, blocks)))
        return float(path.read_text())

    @torch.no_grad()
    def _measure(self, factors: Factors, blocks: Tensor) -> float:
        hooks = [
            self._model.get_submodule(name).register_forward_hook(partial(_add_change, *pair))
            for name, pair in factors.items()
        ]
        loss = self._loss(self._model, blocks).item()
        for hook in hooks:
            hook.remove()
        return loss

    def share_kept(self, merged: Factors, lora: Trained) -> float:
        """1 if the merge does as well on a LoRA's text as that LoRA, 0 if as well as the base."""
        gain = lora.base_loss - self.loss(merged, lora.held_out)
        return gain / (lora.base_loss - lora.own_loss)
