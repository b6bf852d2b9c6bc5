"""From a module, a reference and the knobs to what acts on the transformer."""

from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from editanything.adapters import REF_ATTN_LAYERS
from editanything.knobs import Knobs
from editanything.plan import EditPlan
from editanything.runtime.loading import DTYPES, read_finite
from editanything.runtime.projectors import Weights, adaln_bias, visual_tokens
from editanything.runtime.transformer import Factors, RefAttention, Steering
from engine.files.reader import Reader


@dataclass(frozen=True)
class Module:
    """A module's weights. Of `ref_attn`, only the blocks in use are loaded."""

    projectors: dict[str, Weights]
    role: Tensor | None
    ref_attn: dict[int, Factors]
    device: str
    dtype: torch.dtype

    def steer(self, steering: Steering, reference: Tensor, knobs: Knobs) -> None:
        reference = reference.to("cpu", torch.float32)
        if self.role is not None and knobs.enable_role_embedding:
            steering.role = self.role.to(self.device), knobs.role_strength
        if weights := self.projectors.get("ref_adaln_proj"):
            bias = knobs.adaln_scale * adaln_bias(reference, weights)
            steering.adaln_bias = bias.to(self.device, self.dtype)
        if self.ref_attn:
            tokens = visual_tokens(reference, self.projectors["ref_visual_proj"])
            tokens = (knobs.ref_token_scale * tokens).to(self.device, self.dtype)
            steering.ref_attention = {
                block: RefAttention(tokens, factors, knobs.ref_context_scale, knobs.ref_init_from)
                for block, factors in self.ref_attn.items()
            }


def load_module(plan: EditPlan) -> Module:
    adapters, device, dtype = plan.adapters, plan.machine.device, DTYPES[plan.report.dtype]
    with closing(Reader({})) as reader:

        def factors(block: int, layer: str) -> tuple[Tensor, Tensor]:
            patch = adapters.ref_attn[f"transformer_blocks.{block}.ref_attn.{layer}.weight"][0]
            down, up = (read_finite(reader, tensor, device) for tensor in patch.tensors)
            return down.to(dtype), (plan.knobs.ref_attn_lora_strength * patch.scale * up).to(dtype)

        return Module(
            {
                name: {part: read_finite(reader, tensor, "cpu") for part, tensor in parts.items()}
                for name, parts in adapters.projectors.items()
            },
            read_finite(reader, adapters.role, "cpu") if adapters.role else None,
            {b: {layer: factors(b, layer) for layer in REF_ATTN_LAYERS} for b in plan.ref_blocks},
            device,
            dtype,
        )
