"""The independent answer: stock diffusers with a live PEFT LoRA, and each mechanism as a hook."""

import math

import torch
from diffusers import LTX2InContextPipeline
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition
from safetensors.torch import load_file

from editanything.media.guide import read_frames
from editanything.media.images import load_reference
from editanything.runtime.projectors import adaln_bias, visual_tokens
from engine.progress import unwatched


def rms(x, eps=1e-6):
    return x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt()


def naive_ref_attn(x, memory, attention, factors, strength, scale):
    """Head by head, in float64. `factors` gives (A, B) for a layer."""

    def layer(name, values):
        down, up = (factor.double() for factor in factors(name))
        base = attention.get_submodule(name)(values.float()).double()
        return base + strength * values.double() @ (up @ down).T

    q = rms(layer("to_q", rms(x.double()))) * attention.norm_q.weight
    k, v = rms(layer("to_k", memory)) * attention.norm_k.weight, layer("to_v", memory)
    heads = [
        (qh @ kh.mT / math.sqrt(qh.shape[-1])).softmax(-1) @ vh
        for qh, kh, vh in zip(*(part.chunk(attention.heads, -1) for part in (q, k, v)), strict=True)
    ]
    return (x + scale * layer("to_out.0", torch.cat(heads, -1))).float()


def _under(weights, prefix):
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def _add_mechanisms(pipe, weights, knobs, picture, target_tokens):
    transformer, pixels = pipe.transformer, picture.permute(1, 0, 2, 3)[None] * 2 - 1
    mean, std = (x.view(1, -1, 1, 1, 1) for x in (pipe.vae.latents_mean, pipe.vae.latents_std))
    z = (pipe.vae.encode(pixels).latent_dist.mode() - mean) / std
    span = slice(target_tokens, target_tokens + z.shape[2:].numel())

    def shift(_, args, kwargs):
        coords = kwargs["video_coords"].clone()
        coords[:, 0, span] += 8 * knobs.ref_temporal_offset / 24
        tokens = kwargs["hidden_states"].clone()
        if knobs.enable_role_embedding:
            tokens[:, span] += knobs.role_strength * weights["role_embedding.embedding.weight"][0]
        return args, kwargs | {"video_coords": coords, "hidden_states": tokens}

    transformer.register_forward_pre_hook(shift, with_kwargs=True)
    bias = knobs.adaln_scale * adaln_bias(z, _under(weights, "ref_adaln_proj."))
    transformer.time_embed.register_forward_hook(lambda _m, _a, out: (out[0] + bias, out[1]))
    if not (visual := _under(weights, "ref_visual_proj.")):
        return
    memory = knobs.ref_token_scale * visual_tokens(z, visual)
    for number in range(12, 36):
        own = _under(weights, f"diffusion_model.transformer_blocks.{number}.ref_attn.")

        def attend(block, _, out, own=own):
            def factors(name):
                return own[f"{name}.lora_A.weight"], own[f"{name}.lora_B.weight"]

            scales = knobs.ref_attn_lora_strength, knobs.ref_context_scale
            return naive_ref_attn(out[0], memory, block.attn2, factors, *scales), out[1]

        transformer.transformer_blocks[number].register_forward_hook(attend)


@torch.inference_mode()
def stock_edit(plan, *, mechanisms=True):
    request, clip, sampling, knobs = (
        plan.request,
        plan.report.clip,
        plan.report.sampling,
        plan.knobs,
    )
    pipe, weights = LTX2InContextPipeline.from_pretrained(request.model), load_file(request.lora)
    pipe.load_lora_weights({k: v for k, v in weights.items() if "lora_" in k and "ref_" not in k})
    pipe.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"isolate_modalities": True}), with_kwargs=True
    )
    size = clip.width // plan.adapters.downscale, clip.height // plan.adapters.downscale
    frames = read_frames(plan.guide, *size, clip.frames, unwatched) / 255
    conditions = [LTX2ReferenceCondition(frames.astype("f4"), knobs.guide_strength)]
    if request.reference:
        picture = load_reference(request.reference, clip.width, clip.height, request.resize_mode)
        conditions.insert(0, LTX2ReferenceCondition(picture, knobs.ref_strength))
        if mechanisms:
            tokens = clip.latent_frames * clip.width * clip.height // 1024
            _add_mechanisms(
                pipe, weights, knobs, torch.tensor(picture).permute(2, 0, 1)[None], tokens
            )
    schedule = {"sigmas": sampling.sigmas()}
    if sampling.recipe == "dev":
        shift = {"base_shift": 2.05, "max_shift": 2.05, "shift_terminal": 0.1}
        pipe.scheduler = type(pipe.scheduler)(use_dynamic_shifting=True, **shift)
        schedule = {"num_inference_steps": sampling.steps}
    return pipe(
        request.prompt,
        request.negative_prompt,
        conditions,
        width=clip.width,
        height=clip.height,
        num_frames=clip.frames,
        guidance_scale=sampling.guidance_scale,
        stg_scale=sampling.stg_scale,
        guidance_rescale=sampling.guidance_rescale,
        modality_scale=1,
        audio_modality_scale=1,
        audio_guidance_scale=1,
        audio_stg_scale=0,
        generator=torch.Generator().manual_seed(request.seed),
        max_sequence_length=32,
        attention_kwargs={"scale": knobs.strength_model},
        reference_downscale_factor=plan.adapters.downscale,
        output_type="latent",
        **schedule,
    ).frames
