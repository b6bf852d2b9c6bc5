"""What a model is, judged from the names and shapes of its tensors."""

import re
from dataclasses import dataclass
from typing import Literal

from engine.files.model import MOST_TOKENS, Model, could_be_embedding, has_rows

Kind = Literal["checkpoint", "diffusion-model", "text-encoder", "vae", "model", "lora", "embedding"]

DESCRIPTIONS: dict[Kind, str] = {
    "checkpoint": "a checkpoint",
    "diffusion-model": "a diffusion model",
    "text-encoder": "a text encoder or language model",
    "vae": "a VAE",
    "model": "a model of no known family",
    "lora": "a LoRA",
    "embedding": "an embedding",
}

DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "net.")
_DENOISER_FOLDERS = ("unet/", "transformer/", "transformer_2/")
# What a checkpoint bundles with its denoiser.
COMPANION_PREFIXES = (
    *("first_stage_model.", "vae.", "audio_vae.", "vocoder.", "model_ema."),
    *("cond_stage_model.", "conditioner.", "text_encoders.", "text_embedding_projection."),
)

# A family is recognised by fragments that must all occur among the names. The first match wins.
_Signatures = dict[str, list[tuple[str, ...]]]
_DENOISERS: _Signatures = {
    "SDXL": [("input_blocks.", "label_emb.0.0."), ("down_blocks.", "add_embedding.linear_1.")],
    "SD1.5 or SD2": [("input_blocks.", ".attn2."), ("down_blocks.", ".attn2.")],
    "Flux 2": [("double_stream_modulation_img.",)],
    "HunyuanVideo": [("individual_token_refiner.",), ("context_embedder.token_refiner.",)],
    "Flux": [("double_blocks.",), ("single_blocks.",), ("single_transformer_blocks.",)],
    "SD3": [("joint_blocks.",), ("pos_embed.proj.", "context_embedder.")],
    "LTX-2": [("transformer_blocks.", ".audio_attn1.")],
    "LTX-Video": [("patchify_proj.",)],
    "Qwen-Image": [("transformer_blocks.", ".img_mod.1.")],
    "Wan": [("patch_embedding.", ".ffn.", ".cross_attn."), ("condition_embedder.", ".ffn.")],
    "another UNet": [("input_blocks.",), ("middle_block.",), ("time_embedding.", "down_blocks.")],
    "another diffusion transformer": [("transformer_blocks.",), ("t_embedder.",), ("x_embedder.",)],
}
_TEXT_ENCODERS: _Signatures = {
    "CLIP": [
        ("token_embedding.", "position_embedding."),
        ("text_model.encoder.",),
        ("resblocks.",),
    ],
    "T5": [("encoder.block.", "SelfAttention.")],
    "Llama-style": [("embed_tokens.", ".self_attn.q_proj.")],
    "BERT": [("embeddings.word_embeddings.",)],
    "GPT-2": [("wte.weight", ".attn.c_attn.")],
}
_ADAPTER_KEY = re.compile(
    r"lora\d?[._](down|up|mid|A|B|linear_layer)\b|\.(hada|lokr|oft)_|:\d+:(up|down)$|lora_embedding_"
    r"|\.(diff|diff_b|w_norm|b_norm|set_weight|dora_scale)$"
)
_EMBEDDING_KEYS = {"emb_params", "clip_l", "clip_g", "t5xxl"}
_NARROWEST_ENCODER = 512


@dataclass(frozen=True)
class Identity:
    """`denoiser` names the tensors of the diffusion model, without encoders and VAE."""

    kind: Kind
    family: str | None = None
    denoiser: frozenset[str] = frozenset()


def _family(table: _Signatures, names: list[str]) -> str | None:
    text = "\n".join(names)
    for family, signatures in table.items():
        if any(all(fragment in text for fragment in signature) for signature in signatures):
            return family
    return None


def _is_embedding(model: Model) -> bool:
    if not (model.tensors and could_be_embedding(model)):
        return False
    pickled = model.headers[0].content is not None
    if pickled or all(name in _EMBEDDING_KEYS or name.startswith("<") for name in model.tensors):
        return True
    if len(model.tensors) != 1:
        return False
    # One tensor, named after a token or an encoder and not after a layer.
    [(name, tensor)] = model.tensors.items()
    return tensor.shape[-1] >= _NARROWEST_ENCODER and name not in {"w", "weight", "bias"}


def identify(model: Model) -> Identity:
    """Say what kind of model this is, and of which family."""
    names = list(model.tensors)
    # Some whole models have a few low-rank layers of their own.
    if 4 * sum(1 for name in names if _ADAPTER_KEY.search(name)) > len(names):
        return Identity("lora")
    if len(names) <= MOST_TOKENS and _is_embedding(model.only(has_rows)):
        return Identity("embedding")
    marked = [name for name in names if name.startswith(DENOISER_PREFIXES + _DENOISER_FOLDERS)]
    body = marked or [name for name in names if not name.startswith(COMPANION_PREFIXES)]
    family = _family(_DENOISERS, body)
    if marked or family:
        bundled = model.is_pipeline or any(name.startswith(COMPANION_PREFIXES) for name in names)
        return Identity("checkpoint" if bundled else "diffusion-model", family, frozenset(body))
    if family := _family(_TEXT_ENCODERS, names):
        return Identity("text-encoder", family)
    coder = re.compile(r"(first_stage_model\.|vae\.)?(encoder\.|decoder\.|(post_)?quant_conv\.)")
    return Identity("vae" if names and all(map(coder.match, names)) else "model")
