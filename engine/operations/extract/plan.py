"""Planning an extraction. Which layers changed, and their ranks, are settled when it runs."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from engine.errors import StudioError
from engine.execution.plan import Plan, RunOptions
from engine.execution.survey import survey
from engine.families.kinds import DESCRIPTIONS
from engine.files.header import TensorSpec
from engine.files.publish import Destination
from engine.lora.adapter import MAX_RANK
from engine.lora.loaders import Contents, find_loaders, most_loaded
from engine.lora.naming import Naming, Style
from engine.methods.linear import Linear
from engine.operations.bake.targets import is_turned_layer
from engine.operations.extract.differences import Difference, stacked_shape
from engine.operations.extract.layers import Layer, LinedUp, line_up
from engine.operations.extract.report import ExtractedLayer, ExtractReport
from engine.operations.extract.request import USUAL_RANK, ExtractRequest
from engine.operations.extract.step import ExtractLayer
from engine.operations.inputs import Input, Opened, open_inputs
from engine.operations.lora_files import OutputLayer, asked_style, lora_files
from engine.operations.merge.context import Merge
from engine.operations.merge.request import LayerRules
from engine.operations.outputs import assemble_plan, wants_folder
from engine.operations.record import record_of
from engine.progress import Watcher
from engine.units import count_of, some_of

_MEMORY_BUDGET_BYTES = 650_000_000
_COMPARING_THREADS = 4
# Lookup tables, which PEFT adapts under names of their own, and diffusers not at all.
_EMBEDDING = re.compile(
    r"(\b(embed_tokens|shared|wte|wpe|relative_attention_bias)"
    r"|(token|position|word|type)_embeddings?)\.weight$"
)


def _share(kept: float, total: float) -> float:
    return min(round(kept / total, 5), 1) if total else 1


def _most_threads(steps: Sequence[ExtractLayer]) -> int:
    return max(1, _MEMORY_BUDGET_BYTES // max(step.working_bytes for step in steps))


@dataclass(frozen=True)
class _Contents:
    naming: Naming
    steps: list[ExtractLayer]
    left_out: dict[str, str]
    unchanged: int


@dataclass(frozen=True)
class _Planner:
    request: ExtractRequest
    opened: Opened
    lined_up: LinedUp
    style: Style | None

    @property
    def tuned(self) -> Input:
        return self.opened.inputs[0]

    @property
    def differences(self) -> list[Difference]:
        parts = [part for layer in self.lined_up.layers for part in layer.parts]
        return parts + self.lined_up.outside

    def _step(
        self, naming: Naming, layer: Layer, root: str, parts: Sequence[Difference]
    ) -> ExtractLayer:
        place, shape = parts[0].place, stacked_shape(parts)
        if layer.role != "pair":
            up = TensorSpec(naming.keys(layer.role, root)[1], "F32", shape)
            return ExtractLayer(OutputLayer(root, up), parts)
        is_lookup = naming.style == "peft" and bool(_EMBEDDING.search(place.tensor))
        turned = place.transposed or is_lookup or is_turned_layer(self.tuned.model, place.tensor)
        outputs, *inputs = shape[::-1] if turned else shape
        size, full_rank = self.request.size, min(outputs, math.prod(inputs))
        rank = min(size.rank or USUAL_RANK, full_rank)
        if size.energy:  # a flat spectrum needs the most
            rank = min(math.ceil(size.energy * full_rank), MAX_RANK)
        down_name, up_name = naming.keys("pair", root, ".lora_embedding_B" if is_lookup else "")
        dtype = self.request.saving.dtype_for([parts[0].tuned])
        up = TensorSpec(up_name, dtype, (outputs, rank, *[1] * (len(inputs) - 1)))
        down = TensorSpec(down_name, dtype, (rank, *inputs))
        return ExtractLayer(OutputLayer(root, up, down), parts, turned, size.energy, rank)

    def _steps(self, naming: Naming, layer: Layer) -> list[ExtractLayer]:
        """Raises if the naming cannot hold the layer."""
        tensor = layer.parts[0].tuned
        is_lookup = naming.style == "diffusers" and _EMBEDDING.search(tensor.name)
        if naming.splits and (layer.role != "pair" or is_lookup):
            raise StudioError(
                f"{tensor.path}: the change to {tensor.name} cannot be written under "
                f"{naming.style} names. Use --names comfy or kohya."
            )
        return [self._step(naming, layer, root, parts) for root, parts in layer.outputs(naming)]

    def contents(self, changed: Collection[Difference]) -> _Contents:
        """Name the layers that have any of the `changed` rows."""
        layers = [x for x in self.lined_up.layers if any(part in changed for part in x.parts)]
        if not layers:
            raise StudioError(
                f"{self.tuned.model.path}: does not differ from "
                f"{self.opened.also_read[0].model.name} in any layer that a LoRA can change. "
                "Choose a fine-tune and the model that it was trained from."
            )
        family, force = self.tuned.identity.table, self.request.reading.force
        naming = Naming(self.style or "comfy", family, force=force)
        if family and not self.style:
            style = most_loaded(naming, [[layer.located] for layer in layers], [])
            naming = replace(naming, style=style)
        outside = [part.place.tensor for part in self.lined_up.outside if part in changed]
        left_out = self.lined_up.unmatched | dict.fromkeys(outside, "no LoRA can change it")
        steps, refusals = [], []
        for layer in layers:
            try:
                named = self._steps(naming, layer)
            except StudioError as refusal:
                refusals.append(refusal)
                for part in layer.parts:
                    left_out[part.place.tensor] = f"{naming.style} names cannot hold it"
            else:
                steps += [step for step in named if any(part in changed for part in step.parts)]
        if not steps:
            raise refusals[0]
        names = {part.place.tensor for part in self.differences}
        unchanged = names - {part.place.tensor for part in changed}
        return _Contents(naming, steps, left_out, len(unchanged))

    def plan(self, contents: _Contents, *, surveyed: bool) -> Plan[ExtractReport]:
        naming, steps, left_out = contents.naming, contents.steps, contents.left_out
        opened = replace(self.opened, warnings=list(self.opened.warnings))
        outputs = [step.output for step in steps]
        names = [tensor.name for output in outputs for tensor in output.tensors]
        loads_in, warnings = find_loaders(naming, Contents(names, [], []))
        if surveyed and self.style:
            opened.warnings += warnings
        for reason in dict.fromkeys(left_out.values()):
            lost = [name for name in left_out if left_out[name] == reason]
            opened.warnings.append(
                f"The LoRA is without {'the' if surveyed else 'any'} change to "
                f"{count_of(len(lost), 'tensor')} ({reason}): {some_of(lost)}."
            )
        rank = None if self.request.size.energy else self.request.size.rank or USUAL_RANK
        record = record_of(opened, "extract", names=naming.style, rank=rank)
        layout = lora_files(opened, naming, outputs, record)

        def report(destination: Destination) -> ExtractReport:
            pairs = [step for step in steps if step.output.down]
            energies = [step.energy for step in pairs if step.energy]
            return ExtractReport(
                tuned=self.tuned.model.name,
                base=opened.also_read[0].model.name,
                output=destination.path.resolve().name,
                output_bytes=sum(destination.sizes.values()),
                family=naming.family.name if naming.family else None,
                names=naming.style,
                loads_in=loads_in,
                kept=_share(*map(sum, zip(*energies, strict=True))) if energies else None,
                pairs=[
                    ExtractedLayer(
                        name=step.output.root,
                        rank=step.output.rank,
                        kept=_share(*step.energy) if step.energy else None,
                    )
                    for step in pairs
                ],
                direct_changes=len(steps) - len(pairs),
                unchanged=contents.unchanged,
                left_out=left_out,
                warnings=opened.warnings,
            )

        options = RunOptions(max_threads=_most_threads(steps), computes_much=True)
        return assemble_plan(opened, layout, steps, report, options)

    def refine(self, watch: Watcher) -> Plan[ExtractReport]:
        parts = self.differences
        found = survey("Comparing", Difference.exists, parts, watch, _COMPARING_THREADS)
        contents = self.contents({p for p, exists in zip(parts, found, strict=True) if exists})
        if self.request.size.energy:
            steps = contents.steps
            survey("Choosing ranks", ExtractLayer.settle_rank, steps, watch, _most_threads(steps))
        return self.plan(contents, surveyed=True)


def _without_metadata(source: Input) -> Input:
    """A model's metadata would have loaders take the LoRA for a model."""
    return replace(source, model=source.model.with_headers(lambda h: replace(h, metadata={})))


def plan_extract(request: ExtractRequest) -> Plan[ExtractReport]:
    """The plan in which every layer has changed. It is refined when it runs."""
    opened = open_inputs(request)
    base = opened.open_also(request.base, "the base")
    [tuned] = opened.inputs = [_without_metadata(source) for source in opened.inputs]
    for source in (tuned, base):
        if source.identity.kind in {"lora", "embedding", "vae"}:
            raise StudioError(
                f"{source.model.path}: is {DESCRIPTIONS[source.identity.kind]}. Give a fine-tuned "
                "model, and with --base the one that it was trained from."
            )
    style = asked_style(request.output, request.naming.names)
    if not style and wants_folder(request.output) and tuned.identity.kind != "checkpoint":
        style = "peft"
    merge = Merge(opened, Linear(), LayerRules(**request.layers.options()))
    planner = _Planner(request, opened, line_up(merge, base, for_peft=style == "peft"), style)
    opened.warnings += merge.filters.warnings()
    largest = planner.plan(planner.contents(set(planner.differences)), surveyed=False)
    return replace(largest, refine=planner.refine)
