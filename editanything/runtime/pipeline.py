"""Diffusers' in-context pipeline, for one tile whose text and pictures are already encoded.

It does the packing, the noising, the timesteps by token, the guidance and the steps. This overrides
private methods, which is why the version of diffusers is bounded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from editanything.runtime.transformer import Steering, VideoTransformer
from editanything.sampling import STG_BLOCK, Sampling

StockPipeline: Any = diffusers.LTX2InContextPipeline
NO_PARTS = dict.fromkeys(signature(StockPipeline).parameters)


@dataclass(frozen=True)
class Condition:
    """A normalised latent whose tokens follow the target's. `offset` is in latent frames."""

    latent: Tensor
    strength: float
    offset: int = 0


class _Connected(nn.Module):
    """Stands in for the connectors, which the text has been through."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def forward(self, text: Tensor, mask: Tensor, **_: object) -> tuple[Tensor, Tensor, Tensor]:
        return text, text, mask


class TilePipeline(StockPipeline):  # type: ignore[misc]
    @classmethod
    def of(cls, transformer: VideoTransformer, vae: Any) -> "TilePipeline":
        # With no shift of its own, the scheduler takes the sigmas as they are given.
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()  # type: ignore[no-untyped-call]
        parts = {"transformer": transformer, "vae": vae, "scheduler": scheduler}
        pipeline = cls(**NO_PARTS | parts | {"connectors": _Connected(vae.device)})
        # The stock loop carries audio latents along, and asks for their statistics at its end.
        silence = SimpleNamespace(latents_mean=torch.zeros(1), latents_std=torch.ones(1))
        object.__setattr__(pipeline, "audio_vae", silence)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    @property
    def _execution_device(self) -> Any:
        return self.vae.device

    def _encode_reference_conditions(
        self, reference_conditions: Sequence[Condition], height: int, frame_rate: float, **_: object
    ) -> tuple[Tensor, Tensor, None, list[int]]:
        tokens, places, device = [], [], self._execution_device
        for condition in reference_conditions:
            frames, rows, columns = condition.latent.shape[2:]
            place = self.transformer.rope.prepare_video_coords(
                1, frames, rows, columns, device, fps=frame_rate
            )
            # After the clamp at time 0, which would undo a negative offset.
            place[:, 0] += condition.offset * self.vae_temporal_compression_ratio / frame_rate
            place[:, 1:] *= height // (rows * self.vae_spatial_compression_ratio)
            places.append(place)
            tokens.append(self._pack_latents(condition.latent.to(device, torch.float32)))
        return torch.cat(tokens, 1), torch.cat(places, 2), None, [part.shape[1] for part in tokens]

    def steering_for(
        self, conditions: Sequence[Condition], size: tuple[int, int], sampling: Sampling
    ) -> Steering:
        guide, cell = conditions[-1].latent, self.vae_spatial_compression_ratio**2
        target = guide.shape[2] * size[0] * size[1] // cell
        groups = [target, *(condition.latent.shape[2:].numel() for condition in conditions)]
        stg_block = STG_BLOCK if sampling.stg_scale else None
        return Steering(guide.shape[3:].numel(), groups, stg_block=stg_block)

    def denoise(
        self,
        conditions: Sequence[Condition],
        steering: Steering,
        texts: Sequence[Tensor],
        sampling: Sampling,
        *,
        size: tuple[int, int],
        frame_rate: float,
        seed: int,
        on_step: Callable[[], None],
    ) -> Tensor:
        """Return the latent that the VAE decodes. The guide is the last of the conditions."""

        def after_step(*_: object) -> dict[str, Tensor]:
            on_step()
            return {}

        prompt, negative = (text.to(self._execution_device) for text in (texts[0], texts[-1]))
        mask = prompt.new_ones(prompt.shape[:2])
        self.transformer.steering = steering
        try:
            latent: Tensor = self(
                prompt_embeds=prompt,
                prompt_attention_mask=mask,
                negative_prompt_embeds=negative,
                negative_prompt_attention_mask=mask,
                reference_conditions=list(conditions),
                width=size[0],
                height=size[1],
                num_frames=8 * conditions[-1].latent.shape[2] - 7,
                frame_rate=frame_rate,
                sigmas=sampling.sigmas(),
                guidance_scale=sampling.guidance_scale,
                stg_scale=sampling.stg_scale,
                spatio_temporal_guidance_blocks=[STG_BLOCK],
                guidance_rescale=sampling.guidance_rescale,
                # Left at their defaults, each of these costs a pass in every step.
                modality_scale=1,
                audio_modality_scale=1,
                audio_guidance_scale=1,
                audio_stg_scale=0,
                audio_guidance_rescale=0,
                generator=torch.Generator().manual_seed(seed),
                callback_on_step_end=after_step,
                output_type="latent",
            ).frames
        finally:
            del self.transformer.steering
        return latent
