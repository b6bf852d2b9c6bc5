"""LoRA merges beside their floor."""

from collections.abc import Mapping

from benchmarks.harness import Bench, against_floor, print_heading, print_row
from benchmarks.inputs import Shapes, sdxl_unet

UNRELATED = 100  # LoRAs that were trained apart share next to nothing


def factors(prefix: str, layers: Mapping[str, tuple[int, ...]], rank: int) -> Shapes:
    shapes: Shapes = {}
    for name, (outputs, inputs) in layers.items():
        shapes[f"{prefix}{name}.lora_A.weight"] = rank, inputs
        shapes[f"{prefix}{name}.lora_B.weight"] = outputs, rank
    return shapes


def ltx2(blocks: int = 48, width: int = 4096, rank: int = 128) -> Shapes:
    """480 layers, 1.3 GB in BF16."""
    layers = {
        f"attn{n}.to_{part}": (width, width) for n in "12" for part in ("q", "k", "v", "out.0")
    }
    layers |= {"ff.net.0.proj": (4 * width, width), "ff.net.2": (width, 4 * width)}
    named: Shapes = {f"{i}.{name}": shape for i in range(blocks) for name, shape in layers.items()}
    return factors("diffusion_model.transformer_blocks.", named, rank)


def sdxl(rank: int = 16) -> Shapes:
    """The 722 attention layers of the UNet, and the 264 of the two text encoders."""
    weights = ((name.removesuffix(".weight"), shape) for name, shape in sdxl_unet().items())
    layers = {n: shape for n, shape in weights if "attentions" in n and len(shape) == 2}
    shapes = factors("unet.", layers, rank)
    for prefix, count, width in (("text_encoder", 12, 768), ("text_encoder_2", 32, 1280)):
        layers = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
        layers |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
        for i in range(count):
            shapes |= factors(f"{prefix}.text_model.encoder.layers.{i}.", layers, rank)
    return shapes


def components(bench: Bench) -> None:
    columns = ["Inputs", "Merge", "No sync, s", "x floor", "Synced, s", "x floor", "Peak MB"]
    print_heading("LoRAs, with the full report", columns)
    for label, shapes, dtype, count in (
        ("LTX-2, rank 128", ltx2(), "BF16", 2),
        ("SDXL, rank 16", sdxl(), "F16", 2),
        ("LTX-2, rank 32", ltx2(rank=32), "BF16", 8),
    ):
        with bench.models(shapes, dtype, count, ltx2(1, 64, 4), UNRELATED) as models:
            floor = bench.time("lora_floor", models)
            print_row(f"{count} x {label}", "floor", *against_floor(floor, floor))
            for name, sweep in (("default", False), ("with --sweep", True)):
                print_row(
                    "", name, *against_floor(bench.time("studio", models, sweep=sweep), floor)
                )
