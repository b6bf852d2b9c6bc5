"""The tensors of a checkpoint at any width, for making stand-ins."""

BLOCKS, CHANNELS = 48, 128


def checkpoint_shapes(width: int, rank: int, *, continuation: bool) -> dict[str, tuple[int, ...]]:
    """An unsplit EditAnything checkpoint. The real one has width 4,096 and rank 128."""
    attentions = ("attn1", "attn2", "ref_attn")[: 2 + continuation]
    parts = ("to_q", "to_k", "to_v", "to_out.0")
    layers = {f"{attention}.{part}": (width, width) for attention in attentions for part in parts}
    layers |= {"ff.net.0.proj": (4 * width, width), "ff.net.2": (width, 4 * width)}
    shapes: dict[str, tuple[int, ...]] = {"role_embedding.embedding.weight": (1, CHANNELS)}
    for block in range(BLOCKS):
        for layer, (outputs, inputs) in layers.items():
            root = f"diffusion_model.transformer_blocks.{block}.{layer}"
            shapes[f"{root}.lora_A.weight"] = rank, inputs
            shapes[f"{root}.lora_B.weight"] = outputs, rank
    linears = {
        "ref_adaln_proj.fc1": (4 * rank, CHANNELS * (6 if continuation else 2)),
        "ref_adaln_proj.proj": (9 * width, 4 * rank),
    }
    if continuation:
        shapes["ref_visual_proj.pos_embed"] = 1, 32, width
        shapes |= {f"ref_visual_proj.norm.{part}": (width,) for part in ("weight", "bias")}
        linears["ref_visual_proj.fc1"] = 8 * rank, 3 * CHANNELS
        linears["ref_visual_proj.proj"] = width, 8 * rank
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
