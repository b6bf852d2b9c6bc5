"""LTX-2.3's video stream, with the EditAnything mechanisms.

The layers are diffusers' own, under their own names. Only the two forward passes are ours: they
leave the audio out, modulate by frame and not by token, and use no text mask, which is all ones.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from editanything.base_model import is_audio
from editanything.runtime.projectors import mark_reference

Factors = Mapping[str, tuple[Tensor, Tensor]]  # down and scaled up, by layer


@dataclass(frozen=True)
class RefAttention:
    """One block's attention to the visual tokens, built on the layers of its attention `base`."""

    tokens: Tensor
    factors: Factors
    scale: float
    base: str = "attn2"

    def __call__(self, attention: Any, x: Tensor) -> Tensor:
        def project(layer: str, values: Tensor) -> Tensor:
            down, up = self.factors[layer]
            own: Tensor = attention.get_submodule(layer)(values)
            return own + linear(linear(values, down), up)

        query = attention.norm_q(project("to_q", rms_norm(x, x.shape[-1:], eps=1e-6)))
        key, value = attention.norm_k(project("to_k", self.tokens)), project("to_v", self.tokens)
        q, k, v = (
            part.expand(len(x), -1, -1).unflatten(2, (attention.heads, -1)).transpose(1, 2)
            for part in (query, key, value)
        )
        # Calling the attention as a whole would apply its gates, which this branch never had.
        read = scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return torch.add(x, project("to_out.0", read), alpha=self.scale)


@dataclass
class Steering:
    """What holds for every pass over one tile. No run of `cell` tokens spans two groups."""

    cell: int
    groups: list[int]  # the tokens of the target, the reference if any, and the guide
    role: tuple[Tensor, float] | None = None
    adaln_bias: Tensor | None = None
    ref_attention: Mapping[int, RefAttention] = field(default_factory=dict)
    stg_block: int | None = None
    # Kept from earlier passes. Up to `stg_block`, a perturbed pass equals the plain one.
    rotation: tuple[Tensor, Tensor] | None = None
    before_stg: Tensor | None = None


def _adopt_video_parts(module: nn.Module, stock: nn.Module) -> None:
    for name, part in (*stock.named_children(), *stock.named_parameters(recurse=False)):
        if not is_audio(name):
            setattr(module, name, part)


class Block(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        _adopt_video_parts(self, stock)

    def forward(
        self: Any,
        x: Tensor,
        modulation: Tensor,
        text: Tensor,
        text_modulation: Tensor,
        rotation: tuple[Tensor, Tensor],
        perturbed: bool,
        ref_attention: RefAttention | None,
    ) -> Tensor:
        """`x` is (batch, cells, cell, width), and `modulation` (batch, cells, 9, 1, width)."""
        values = (modulation + self.scale_shift_table[:, None]).unbind(2)
        text_shift, text_scale = (text_modulation + self.prompt_scale_shift_table).split(1, 1)
        text = torch.addcmul(text_shift, text, 1 + text_scale)
        for layer, norm, first, arguments in (
            (self.attn1, self.norm1, 0, {"query_rotary_emb": rotation, "all_perturbed": perturbed}),
            (self.attn2, self.norm2, 6, {"encoder_hidden_states": text}),
            (self.ff, self.norm3, 3, {}),
        ):
            shift, scale, gate = values[first : first + 3]
            entering = torch.addcmul(shift, norm(x), 1 + scale).flatten(1, 2)
            x = torch.addcmul(x, layer(entering, **arguments).view_as(x), gate)
        if ref_attention:
            x = ref_attention(getattr(self, ref_attention.base), x.flatten(1, 2)).view_as(x)
        return x


class VideoTransformer(nn.Module):
    """Stands in for diffusers' transformer. The first `offloaded` blocks wait in main memory."""

    steering: Steering

    def __init__(self, stock: Any) -> None:
        super().__init__()
        _adopt_video_parts(self, stock)
        self.config, self.audio_rope = stock.config, stock.audio_rope
        self.transformer_blocks = nn.ModuleList(map(Block, stock.transformer_blocks))
        self.offloaded = 0

    @contextmanager
    def cache_context(self, *_: object, **__: object) -> Iterator[None]:
        yield

    def forward(
        self: Any,
        hidden_states: Tensor,
        audio_hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        sigma: Tensor,
        video_coords: Tensor,
        spatio_temporal_guidance_blocks: list[int] | None = None,
        **_: object,
    ) -> tuple[Tensor, Tensor]:
        """Return the velocity of every token, and the audio as it came."""
        steering, batch, dtype = self.steering, len(hidden_states), hidden_states.dtype
        modulation, embedded = self._modulation(timestep, dtype)
        text_modulation, _embedded = self.prompt_adaln(sigma, batch_size=batch, hidden_dtype=dtype)
        steering.rotation = steering.rotation or self.rope(video_coords[:1])
        rotation = tuple(table.expand(batch, -1, -1, -1) for table in steering.rotation)
        perturbed = bool(spatio_temporal_guidance_blocks)
        x = steering.before_stg if perturbed else self._enter(hidden_states)
        shared = modulation, encoder_hidden_states, text_modulation.view(batch, 2, -1), rotation
        for number in range(steering.stg_block if perturbed else 0, len(self.transformer_blocks)):
            if number == steering.stg_block:
                steering.before_stg = x[-1:]
            own = perturbed and number == steering.stg_block, steering.ref_attention.get(number)
            x = self._run_block(number, x, *shared, *own)
        shift, scale = (embedded + self.scale_shift_table[:, None]).unbind(2)
        velocity = self.proj_out(torch.addcmul(shift, self.norm_out(x), 1 + scale))
        return velocity.flatten(1, 2), audio_hidden_states

    def _enter(self: Any, tokens: Tensor) -> Tensor:
        steering = self.steering
        if steering.role:
            target, reference, _ = steering.groups
            tokens = mark_reference(tokens, slice(target, target + reference), *steering.role)
        entered: Tensor = self.proj_in(tokens)
        return entered.view(len(tokens), -1, steering.cell, entered.shape[-1])

    def _modulation(self: Any, timestep: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Computed once for each group, and spread over its cells."""
        steering, batch = self.steering, len(timestep)
        firsts = torch.cat([part[:, :1] for part in torch.split(timestep, steering.groups, 1)], 1)
        values, embedded = self.time_embed(firsts.flatten(), batch_size=batch, hidden_dtype=dtype)
        if steering.adaln_bias is not None:
            values = values + steering.adaln_bias
        cells = [i for i, size in enumerate(steering.groups) for _ in range(size // steering.cell)]
        shape = batch, len(steering.groups), -1, 1, embedded.shape[-1]
        return values.view(shape)[:, cells], embedded.view(shape)[:, cells]

    def _run_block(self, number: int, x: Tensor, *arguments: object) -> Any:
        block = self.transformer_blocks[number]
        if number >= self.offloaded:
            return block(x, *arguments)
        # Weights never change, so the copies are dropped and not sent back.
        fetched = {name: t.to(x.device, copy=True) for name, t in block.state_dict().items()}
        return functional_call(block, fetched, (x, *arguments))
