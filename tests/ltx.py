"""LTX-2.3 and EditAnything with random weights, at any width. The tests use the smallest."""

import string
from pathlib import Path
from typing import Any

import av
import diffusers as _diffusers
import numpy as np
import torch
import transformers as _transformers
from numpy.typing import NDArray
from torch import Tensor

from editanything.shapes import checkpoint_shapes

diffusers: Any = _diffusers
transformers: Any = _transformers


def _text_side(width: int, tokens: int) -> dict[str, Any]:
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁"]
    vocabulary = {token: i for i, token in enumerate([*specials, *string.printable[:94]])}
    text = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": width // 2}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config={**text, "vocab_size": 128}, vision_config=vision, mm_tokens_per_image=4
    )
    return {
        "text_encoder": transformers.Gemma3ForConditionalGeneration(config),
        "tokenizer": transformers.GemmaTokenizer(vocabulary, [], model_max_length=tokens),
    }


def _video_vae() -> Any:
    vae = diffusers.AutoencoderKLLTX2Video(
        block_out_channels=(16, 32, 64, 64),
        decoder_block_out_channels=(16, 32, 32, 64),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
        decoder_spatio_temporal_scaling=True,
        decoder_inject_noise=False,
        upsample_type=("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
        upsample_residual=False,
        upsample_factor=(2, 2, 1, 2),
        decoder_spatial_padding_mode="zeros",
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    # Fresh statistics are 0 and 1, which would hide a normalisation that is left out.
    vae.latents_mean.normal_(0, 0.1)
    vae.latents_std.uniform_(0.5, 1.5)
    return vae


def random_pipeline(heads: int = 2, head: int = 16, tokens: int = 32) -> Any:
    """The audio stream and the text encoder have half the video stream's width."""
    torch.manual_seed(0)
    width, half = heads * head, heads * head // 2
    transformer = diffusers.LTX2VideoTransformer3DModel(
        num_attention_heads=heads,
        attention_head_dim=head,
        cross_attention_dim=width,
        audio_in_channels=4,
        audio_out_channels=4,
        audio_num_attention_heads=heads,
        audio_attention_head_dim=head // 2,
        audio_cross_attention_dim=half,
        use_prompt_embeddings=False,
        rope_type="split",
        **dict.fromkeys(("gated_attn", "cross_attn_mod", "perturbed_attn"), True),
        **dict.fromkeys(("audio_gated_attn", "audio_cross_attn_mod"), True),
    )
    for name, weight in transformer.named_parameters():
        if ".norm_" in name:
            weight.data.uniform_(0.5, 1.5)
    streams: dict[str, Any] = {}
    for stream, size in (("video", head), ("audio", head // 2)):
        own = {"num_attention_heads": heads, "attention_head_dim": size, "num_layers": 1}
        streams |= {f"{stream}_connector_{k}": v for k, v in own.items()}
        streams |= {f"{stream}_connector_num_learnable_registers": 8}
        streams |= {f"{stream}_gated_attn": True, f"{stream}_hidden_dim": heads * size}
    return diffusers.LTX2InContextPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=transformer,
        vae=_video_vae(),
        connectors=diffusers.LTX2TextConnectors(
            half, 3, rope_type="split", per_modality_projections=True, proj_bias=True, **streams
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8
        ),
        vocoder=diffusers.LTX2Vocoder(16, 32, 2, [4, 4], [2, 2], [3], [[1, 3, 5]]),
        **_text_side(half, tokens),
    )


def random_checkpoint(
    width: int = 32, rank: int = 4, *, continuation: bool = True, seed: int = 0
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator) * 0.3 / shape[-1] ** 0.5
        for name, shape in checkpoint_shapes(width, rank, continuation=continuation).items()
    }


def moving_pattern(frames: int, width: int, height: int) -> NDArray[np.uint8]:
    t, y, x, colour = np.ogrid[:frames, :height, :width, :3]
    waves = np.sin(x * (colour + 1) / 17 + t / 3) * np.cos(y / (9 + 4 * colour))
    return np.asarray(127 + 100 * waves, np.uint8)


def write_guide(path: Path, frames: int, width: int, height: int) -> Path:
    """A silent clip at 24 frames a second."""
    with av.open(path, "w") as file:
        video = file.add_stream("libx264", 24, width=width, height=height)
        for pixels in moving_pattern(frames, width, height):
            file.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(video.encode(None))
    return path
