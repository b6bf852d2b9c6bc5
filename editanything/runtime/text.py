"""The text side: Gemma and the connectors. Their weights never stay on the card."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from torch import Tensor

from editanything.runtime.loading import load_part, loading
from editanything.runtime.pipeline import NO_PARTS, StockPipeline

_MOST_TOKENS, _REMEMBERED = 1024, 32


class TextEncoder:
    """Remembers its latest prompts."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        self._folder, self._device, self._dtype = folder, torch.device(device), dtype
        with loading(folder / "tokenizer"):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                folder / "tokenizer", trust_remote_code=False
            )
        self.most_tokens: int = min(_MOST_TOKENS, self._tokenizer.model_max_length)
        self._kept: dict[str, Any] = {}
        self.known: dict[str, Tensor] = {}

    def count_tokens(self, prompt: str) -> int:
        return len(self._tokenizer(prompt.strip(), verbose=False).input_ids)

    def encode(self, prompts: list[str], *, keep: bool) -> list[Tensor]:
        """Unless `keep`, each model is let go before the next is loaded."""
        if not keep:
            self._kept.clear()
        if new := [prompt for prompt in dict.fromkeys(prompts) if prompt not in self.known]:
            states = self._hidden_states(new, self._part("text_encoder", self._gemma, keep))
            connectors = self._part("connectors", self._connectors, keep)
            for prompt, (hidden, mask) in zip(new, states, strict=True):
                self.known[prompt] = connectors(hidden, mask)[0].cpu()
        for prompt in prompts:
            self.known[prompt] = self.known.pop(prompt)
        self.known = dict(list(self.known.items())[-_REMEMBERED:])
        return [self.known[prompt] for prompt in prompts]

    def _hidden_states(self, prompts: list[str], gemma: Any) -> list[tuple[Tensor, Tensor]]:
        stock = StockPipeline(**NO_PARTS | {"text_encoder": gemma, "tokenizer": self._tokenizer})
        options = {"max_sequence_length": self.most_tokens, "dtype": self._dtype}
        return [
            stock.encode_prompt(prompt, None, False, device=self._device, **options)[:2]
            for prompt in prompts
        ]

    def _part(self, name: str, load: Callable[[Path], Any], keep: bool) -> Any:
        if (part := self._kept.get(name)) is None:
            part = load(self._folder / name)
            if self._device.type != "cpu":
                part = accelerate.cpu_offload(part, self._device)
            if keep:
                self._kept[name] = part
        return part

    def _gemma(self, folder: Path) -> Any:
        stock = transformers.Gemma3ForConditionalGeneration
        whole = load_part(stock, folder, "language_model", dtype=self._dtype)
        return whole.model  # without the head, whose logits nobody reads

    def _connectors(self, folder: Path) -> Any:
        return load_part(diffusers.LTX2TextConnectors, folder, torch_dtype=self._dtype)
