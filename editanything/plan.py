"""From a request to an edit that is known to fit. No weight is read."""

from dataclasses import dataclass

from editanything.adapters import REF_ATTN_LAYERS, Adapters, adapter_warnings, open_adapters
from editanything.base_model import BaseModelFiles, open_base_model
from editanything.clip import DEFAULT_MOST_FRAMES, choose_clip
from editanything.keys import TRAINED_BLOCKS
from editanything.knobs import Knobs
from editanything.machine import Machine, probe
from editanything.media.guide import Guide, open_guide
from editanything.media.images import open_image
from editanything.placement import Workload, place
from editanything.report import EditReport, Sources
from editanything.request import EditRequest
from editanything.sampling import RECIPES, STG_BLOCK, Sampling, cut_tiles
from engine.errors import StudioError
from engine.files.publish import Destination
from engine.files.source import input_path
from engine.operations.outputs import file_path

_LONGEST_TILE_S = 20  # the range of the model's positions in time
_SLOW_ON_CPU = 1_000_000_000  # parameters


@dataclass(frozen=True)
class EditPlan:
    """`report` holds the clip, the sampling and the placement that were chosen."""

    request: EditRequest
    guide: Guide
    base: BaseModelFiles
    adapters: Adapters
    knobs: Knobs
    machine: Machine
    destination: Destination
    report: EditReport

    @property
    def ref_blocks(self) -> range:
        """The blocks in which ref_attn acts."""
        acts = self.request.reference and self.adapters.ref_attn and self.knobs.ref_context_scale
        return range(self.knobs.ref_start_block, self.knobs.ref_end_block + 1) if acts else range(0)


def _check_blocks(plan: EditPlan) -> None:
    knobs, module = plan.knobs, plan.adapters.module
    first, last = knobs.ref_start_block, knobs.ref_end_block
    if not (module and plan.adapters.ref_attn):
        return
    asked = f"--ref-start-block {first} and --ref-end-block {last}"
    if not first <= last < plan.base.blocks:
        raise StudioError(
            f"{asked} are no range among the {plan.base.blocks} blocks of {plan.base.model.name}. "
            "Leave both to their defaults."
        )
    if (first < TRAINED_BLOCKS[0] or last > TRAINED_BLOCKS[1]) and not plan.request.force:
        raise StudioError(
            f"{module.path}: was trained in blocks {TRAINED_BLOCKS[0]} to {TRAINED_BLOCKS[1]}, and "
            f"{asked} go beyond them, which ruins the picture. Stay within, or add --force."
        )
    for name in (f"{b}.ref_attn.{layer}" for b in plan.ref_blocks for layer in REF_ATTN_LAYERS):
        if f"transformer_blocks.{name}.weight" not in plan.adapters.ref_attn:
            raise StudioError(
                f"{module.path}: has no LoRA for transformer_blocks.{name}. "
                "Download or split the checkpoint again."
            )


def _sampling(request: EditRequest, base: BaseModelFiles) -> tuple[Sampling, list[str]]:
    own = "distilled" if base.is_distilled else "dev"
    recipe = RECIPES[own if request.sampling == "auto" else request.sampling]
    given = request.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    sampling = recipe.model_copy(update=given)
    if sampling.stg_scale and base.blocks <= STG_BLOCK:
        raise StudioError(
            f"{base.model.path}: has no block {STG_BLOCK} for spatio-temporal guidance to skip. "
            "Use --stg-scale 0."
        )
    warnings = []
    if sampling.recipe != own:
        warnings.append(f"{base.model.name} looks like a {own} model, and is not sampled as one.")
    if sampling.recipe == "distilled" and sampling.steps != recipe.steps:
        warnings.append(f"The distilled model was trained for {recipe.steps} steps.")
    if request.negative_prompt and sampling.guidance_scale == 1:
        warnings.append("The negative prompt has no effect at guidance scale 1.")
    return sampling, warnings


def _knob_warnings(request: EditRequest, adapters: Adapters) -> list[str]:
    knobs, has_reference = request.for_build(adapters.build), request.reference is not None
    ignored = knobs.ignored(adapters.extras, has_reference=has_reference)
    if request.enable_role_embedding is None:
        ignored.pop("enable_role_embedding", None)
    warnings = [f"--{name.replace('_', '-')} has no effect {why}." for name, why in ignored.items()]
    if has_reference and adapters.role:
        if knobs.enable_role_embedding and adapters.build == "continuation":
            warnings.append("The continuation was trained without the role embedding, which is on.")
        if not knobs.enable_role_embedding and adapters.build == "first":
            warnings.append("The first build was trained with the role embedding, which is off.")
    return warnings


def plan_edit(request: EditRequest) -> EditPlan:
    """`request` is resolved."""
    assert request.model
    assert request.lora
    guide = open_guide(input_path(request.guide), (request.frames or DEFAULT_MOST_FRAMES) + 8)
    if request.reference:
        open_image(input_path(request.reference))
    base = open_base_model(request.model)
    adapters = open_adapters(request.lora, request.module, base)
    knobs, step = request.for_build(adapters.build), 32 * adapters.downscale
    clip, warnings = choose_clip(guide, request.width, request.height, request.frames, step)
    sampling, more = _sampling(request, base)
    warnings += more + adapter_warnings(adapters, has_reference=request.reference is not None)
    warnings += _knob_warnings(request, adapters)
    machine = probe(request.device)
    extra = sum(p.up.size * 2 for patches in adapters.ref_attn.values() for p in patches)
    footprint = base.footprint(machine.device, extra)
    if machine.device == "cpu" and footprint.blocks * footprint.block > _SLOW_ON_CPU:
        warnings.append("Without a GPU, a model of this size takes hours for a short clip.")
    work = Workload(
        clip.latent_frames,
        clip.width * clip.height,
        batch=1 + (sampling.guidance_scale > 1),
        longest_tile=int(_LONGEST_TILE_S * clip.frame_rate) // 8 + 2,
    )
    placement = place(
        base.model.name,
        footprint,
        machine,
        work,
        tile=request.tile_frames and request.tile_frames // 8,
        storage=request.storage,
        offload=request.offload,
    )
    tiles = cut_tiles(work.frames, placement.tile, request.tile_overlap // 8)
    if len(tiles) > 1:
        warnings.append(
            f"The clip is made in {len(tiles)} tiles. What is added may differ in each."
        )
    path = file_path(request.output, ".mp4")
    # Even noise takes less than a byte for each pixel.
    room = {path: work.pixels * clip.frames + (1 << 20)}
    destination = Destination(path, room, request.overwrite, request.paths())
    destination.check()
    report = EditReport(
        output=path.name,
        sources=Sources(
            guide=guide.path.name,
            reference=request.reference.name if request.reference else None,
            model=base.model.name,
            lora=adapters.lora.name,
            module=adapters.module.name if adapters.module else None,
        ),
        build=adapters.build,
        clip=clip,
        sound=guide.has_sound,
        sampling=sampling,
        sigmas=sampling.sigmas(),
        knobs=knobs.acting(adapters.extras if request.reference else ()),
        device=machine.name,
        dtype=base.dtype_on(machine.device),
        placement=placement,
        tiles=[(tile.start, tile.stop) for tile in tiles],
        warnings=warnings,
        **request.model_dump(include={"prompt", "negative_prompt", "seed", "resize_mode"}),
    )
    plan = EditPlan(request, guide, base, adapters, knobs, machine, destination, report)
    _check_blocks(plan)
    return plan
