"""Planning a merge of checkpoints, diffusion models or text encoders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from engine.errors import StudioError
from engine.execution.plan import Copy, Plan, Step
from engine.families.blocks import LayerName, name_layers
from engine.families.layout import is_marker
from engine.files.header import StoredTensor, TensorSpec
from engine.files.quantisation import is_low_bit
from engine.methods.add_difference import AddDifference
from engine.methods.protocol import TensorMethod
from engine.methods.tiles import Mask
from engine.numerics.arrays import STORAGE
from engine.operations.fp8 import as_saved
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import DISCARDED, TAKEN, Decision, decide
from engine.operations.merge.dense.checks import check_base, check_related
from engine.operations.merge.dense.inpainting import MergeFirstConvolution, shared_shape
from engine.operations.merge.dense.names import EMA_PREFIX, Aligned, align, is_schedule, is_weight
from engine.operations.merge.dense.step import MergeTensor
from engine.operations.merge.report import Report
from engine.operations.merge.summary import TensorPlan, refuse_nothing_blended, summarise
from engine.operations.merge.usage import Usage
from engine.operations.merge.weights import Weights, layer_weights, without_weightless
from engine.operations.model_files import component_prefix, model_files
from engine.operations.outputs import assemble_plan
from engine.units import count_of, some_of

Providers = Mapping[Input, StoredTensor]  # in input order; the first is the anchor


def _reason_to_copy(name: str, providers: Providers) -> str | None:
    """Why a tensor is not something to do arithmetic on."""
    if is_marker(name):
        return "sampling mode marker"
    if is_schedule(name):
        return "noise schedule"
    if any(is_low_bit(tensor) for tensor in providers.values()):
        return "low-bit tensor"
    # Old merges turned position_ids into floats, and blending would turn 77 into 76.99.
    if name.endswith("position_ids") or any(t.dtype not in STORAGE for t in providers.values()):
        return "integer or boolean tensor"
    return None if next(iter(providers.values())).size else "empty tensor"


@dataclass(frozen=True)
class _Planner:
    merge: Merge
    method: TensorMethod
    base: Aligned | None
    layers: Mapping[Input, Mapping[str, LayerName]]  # by tensor, if there are rules for blocks
    # A model may have 200,000 tensors, and nearly all of them get the same decision.
    _seen: dict[object, tuple[Decision, tuple[float, ...]]] = field(default_factory=dict)

    def decide(self, name: str, providers: Providers) -> tuple[TensorPlan, Step | None]:
        merge = self.merge
        spellings = {name, *(tensor.name for tensor in providers.values())}
        base = self.base.tensors.get(name) if self.base else None
        operands = {**providers, self.base.source: base} if self.base and base else providers
        narrow = None if merge.filters.verdict(spellings) else shared_shape(name, operands)
        shapes = {source: narrow or tensor.shape for source, tensor in providers.items()}
        decision = decide(merge, name, shapes, spellings, _reason_to_copy(name, operands))
        owner = next(iter(decision.fitting or providers))
        anchor = providers[owner]
        if decision.action != "dropped" and (reason := self._orphaned(name, owner)):
            decision = Decision("dropped", reason)
        if decision.action == "blended" and not (base and (narrow or base.shape == anchor.shape)):
            decision = self._without_base(name, decision, base)
        if decision.action == "blended" and narrow:
            decision = replace(decision, reason="in the latent's channels; the others are A's")
        by_input, method = None, self.method
        if decision.action == "blended" and merge.weight_rules:
            layer = self.layers.get(owner, {}).get(anchor.name)
            by_input = layer_weights(merge, spellings, layer, name)
            decision = without_weightless(decision, by_input)
            if not decision.sources:  # it becomes the base's or, if it has none, stays as it is
                decision, method = replace(decision, sources=[owner]), AddDifference()
                by_input = {owner: 0 if base else 1}
        decision, weights = self._shared(decision, by_input)
        if decision.action != "blended":
            planned = TensorPlan(TensorSpec(name, anchor.dtype, anchor.shape), decision)
            return planned, Copy.of(name, anchor) if decision.action == "copied" else None
        fitting = {source: providers[source] for source in decision.fitting}
        out = TensorSpec(name, merge.saving.dtype_for(list(fitting.values())), anchor.shape)
        # Beside a base, the zeros that stand for a missing tensor are a difference of zero.
        sources: list[StoredTensor | Mask | None] = [fitting.get(s, base) for s in decision.sources]
        if base:
            sources += filter(None, (method.mask(name, s.letter) for s in decision.sources))
            sources.append(base)
        strict = merge.mismatch == "error"
        step = MergeTensor(tuple(sources), out, method, weights, strict)
        if narrow:
            shared = replace(out, shape=narrow)
            widest = next(iter(providers.values()))
            out = replace(out, shape=widest.shape)
            step = MergeFirstConvolution(sources, shared, method, weights, strict, widest, out)
        return TensorPlan(out, decision, step.row_stats), step

    def _without_base(self, name: str, decision: Decision, base: StoredTensor | None) -> Decision:
        """The decision on a tensor for which a base, if there is one, gives no difference."""
        if self.base is None:
            return decision
        reason = "another shape in the base" if base else "missing from the base"
        if self.merge.mismatch == "error":
            raise StudioError(
                f"{self.base.source.model.path}: {name} is {reason}. Exclude it, or use "
                "--mismatch skip to keep Model A's."
            )
        return Decision("copied", reason, decision.fitting[:1], decision.fitting, mismatched=True)

    def _shared(
        self, decision: Decision, by_input: Weights | None
    ) -> tuple[Decision, tuple[float, ...]]:
        """The first decision that equals this one, and the weights of its sources."""
        weights = tuple(by_input[s] if by_input else s.prior for s in decision.sources)
        inputs = tuple(decision.sources), tuple(decision.fitting), tuple(decision.weightless)
        key = decision.action, decision.reason, inputs, weights
        return self._seen.setdefault(key, (decision, weights))

    def _orphaned(self, name: str, owner: Input) -> str | None:
        """Why a tensor that Model A lacks must not be added to it."""
        first = self.merge.inputs[0]
        if is_marker(name) and owner is not self.merge.lead:
            return f"sampling mode marker that {self.merge.lead.letter} lacks"
        if owner is first:
            return None
        if name.startswith(EMA_PREFIX):
            return "EMA weight that A lacks"
        # Transformers would untie the head, and so use another input's unblended.
        if (
            name == "lm_head.weight"
            and first.model.folder
            and first.identity.kind == "text-encoder"
        ):
            return "an output head, which A ties to its embedding or lacks"
        prefix = component_prefix(self.merge.opened, name)
        if any(component.prefix == prefix for component in first.model.components):
            return None
        if first.model.folder and (first.model.folder / prefix / "config.json").exists():
            raise StudioError(
                f"{first.model.folder / prefix}: has a configuration but no weights. "
                f"Finish the download, or leave it out with --discard {prefix}"
            )
        return "of a component that A lacks"


def _marker_warnings(merge: Merge, aligned: Sequence[Aligned]) -> list[str]:
    owners: dict[str, list[str]] = {}
    for item in aligned:
        for name in filter(is_marker, item.left_out | item.tensors):
            owners.setdefault(name, []).append(item.source.model.name)
    return [
        f"The sampling mode marker {name} is only in {', '.join(names)}. The inputs may predict "
        f"different things; the result follows Model {merge.lead.letter}."
        for name, names in owners.items()
        if len(names) < len(aligned)
    ]


def _left_out(merge: Merge, aligned: Sequence[Aligned]) -> list[TensorPlan]:
    """What only an input in another naming has. Its weights are warned of."""
    tensor_plans = []
    for item in aligned:
        tensors = item.left_out
        decision = Decision("dropped", f"only in {item.source.letter}, which is named another way")
        tensor_plans += [
            TensorPlan(TensorSpec(n, t.dtype, t.shape), decision) for n, t in tensors.items()
        ]
        if names := list(filter(is_weight, tensors)):
            merge.warnings.append(
                f"{item.source.model.name} is named another way than Model A, so the result is "
                f"without {count_of(len(names), 'tensor')} that only it has: {some_of(names)}."
            )
    return tensor_plans


def _addition_warnings(merge: Merge, tensor_plans: Sequence[TensorPlan]) -> list[str]:
    known = merge.inputs[0].model.tensors
    added = [
        f.tensor.name
        for f in tensor_plans
        if f.decision.action != "dropped" and f.tensor.name not in known
    ]
    warning = (
        f"The result has {count_of(len(added), 'tensor')} that Model A lacks: {some_of(added)}."
    )
    return [warning] if added else []


def _count_usage(usage: Usage, providers: Providers, decision: Decision) -> None:
    """Only weights that could be blended count and, in an input with a denoiser, only its."""
    if decision.action == "copied" and not decision.mismatched:
        return
    for source, tensor in providers.items():
        if tensor.name in source.identity.denoiser or not source.identity.denoiser:
            usage.add_layer([source], [decision], tensor.size)


def _plan_tensors(
    merge: Merge, method: TensorMethod, base: Input | None
) -> tuple[list[TensorPlan], list[Step]]:
    if base:
        check_base(merge, base)
    aligned = align([*merge.inputs, base] if base else merge.inputs)
    check_related(merge, aligned)
    layers = {}
    if merge.weight_rules.has_blocks:
        layers = {source: name_layers(source.model, source.identity) for source in merge.inputs}
        first = merge.inputs[0]
        family = first.identity.table
        merge.weight_rules.find_blocks(first, family, layers[first].values(), lora=False)
    planner = _Planner(merge, method, aligned.pop() if base else None, layers)
    usage = Usage("parameters")
    tensor_plans, steps = [], []
    for name in dict.fromkeys(name for item in aligned for name in item.tensors):
        providers = {item.source: item.tensors[name] for item in aligned if name in item.tensors}
        planned, step = planner.decide(name, providers)
        _count_usage(usage, providers, planned.decision)
        tensor_plans.append(planned)
        if step:
            steps.append(step)
    refuse_nothing_blended(merge, tensor_plans)
    usage.require_most(merge, "Choose models with the same layers, --exclude those that differ")
    merge.warnings += _marker_warnings(merge, aligned) + _addition_warnings(merge, tensor_plans)
    for name, (tensor, file) in merge.opened.taken.items():
        decision = Decision("dropped", DISCARDED)
        if merge.filters.verdict([name]) != "discard":
            decision = Decision("copied", f"{TAKEN} {file}")
            steps.append(Copy.of(name, tensor))
        tensor_plans.append(TensorPlan(TensorSpec(name, tensor.dtype, tensor.shape), decision))
    return tensor_plans + _left_out(merge, aligned), steps


def _repeats_a_source(step: Step) -> bool:
    """Whether the weights leave a tensor as one input, or the base, has it."""
    if not isinstance(step, MergeTensor) or len(step.weights) > 1:
        return False
    adds_all = isinstance(step.method, AddDifference) and step.weights == (1,)
    return adds_all or step.weights == (0,) or not step.method.needs_base


def plan_dense(merge: Merge, method: TensorMethod, base: Input | None) -> Plan[Report]:
    """Decide for each tensor of the inputs' union whether it is blended, copied or dropped."""
    tensor_plans, steps = _plan_tensors(merge, method, base)
    kept = [planned.tensor for planned in tensor_plans if planned.decision.action != "dropped"]
    unchanged = frozenset(step.name for step in steps if _repeats_a_source(step))
    saved, writing, options = as_saved(
        merge.opened, kept, steps, merge.options, unchanged=unchanged
    )
    if saved is not kept:
        specs = {tensor.name: tensor for tensor in saved}
        tensor_plans = [replace(p, tensor=specs.get(p.tensor.name, p.tensor)) for p in tensor_plans]
    return assemble_plan(
        merge.opened,
        model_files(merge.opened, saved, merge.record()),
        writing,
        lambda destination: summarise(merge, destination, tensor_plans),
        options,
    )
