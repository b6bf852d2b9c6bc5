"""What a model is, judged from the names and shapes of its tensors."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from engine.families.tables import Family, denoiser_families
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

# What has no table is recognised as a table's `signatures` are. The first match wins.
_Signatures = Mapping[str, Sequence[Sequence[str]]]
_OTHER_DENOISERS: _Signatures = {
    "LTX-Video": [("patchify_proj.",)],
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
    r"|\.(diff|diff_[bm]|w_norm|b_norm|set_weight|dora_scale)$"
)
_EMBEDDING_KEYS = {"emb_params", "clip_l", "clip_g", "t5xxl"}
_NARROWEST_ENCODER = 512
_CODER = re.compile(r"(first_stage_model\.|vae\.)?(encoder\.|decoder\.|(post_)?quant_conv\.)")
_TRAINING_STATE = ("loss.", "model_ema.")


@dataclass(frozen=True)
class Identity:
    """`denoiser` names the tensors of the diffusion model, without encoders and VAE."""

    kind: Kind
    family: str | None = None
    denoiser: frozenset[str] = frozenset()
    table: Family | None = field(default=None, compare=False)  # the denoiser's, if it has one


def describe_tensors(model: Model, names: Iterable[str]) -> str:
    """The lines that signatures and variants are searched in."""
    return "\n".join(f"{n} {'x'.join(map(str, model.tensors[n].shape))}" for n in names)


def _holds(text: str, fragment: str) -> bool:
    return fragment[1:] not in text if fragment.startswith("!") else fragment in text


def _family(table: _Signatures, text: str) -> str | None:
    for family, signatures in table.items():
        if any(all(_holds(text, part) for part in signature) for signature in signatures):
            return family
    return None


def _is_vae(names: Sequence[str]) -> bool:
    """Beside its encoder and decoder, a VAE may have statistics and what its training left."""
    weights = [name for name in names if not name.startswith(_TRAINING_STATE)]
    return 2 * sum(1 for name in weights if _CODER.match(name)) > len(weights)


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
    tables = {table.name: table for table in denoiser_families()}
    signatures = {**{name: table.signatures for name, table in tables.items()}, **_OTHER_DENOISERS}
    family = _family(signatures, describe_tensors(model, names if model.is_pipeline else body))
    if marked or family:
        bundled = model.is_pipeline or any(name.startswith(COMPANION_PREFIXES) for name in names)
        kind: Kind = "checkpoint" if bundled else "diffusion-model"
        return Identity(kind, family, frozenset(body), tables.get(family or ""))
    family = _family(_TEXT_ENCODERS, "\n".join(names))
    if family:
        return Identity("text-encoder", family)
    return Identity("vae" if _is_vae(names) else "model")
