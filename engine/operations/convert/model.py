"""Converting a model: casting it, leaving tensors out, and taking parts from other files."""

import re
from collections import Counter

from engine.errors import StudioError
from engine.execution.plan import Convert, Copy, Plan, Step
from engine.families.kinds import DESCRIPTIONS
from engine.families.layout import is_marker
from engine.files.header import StoredTensor, TensorSpec
from engine.files.publish import Destination
from engine.numerics.arrays import STORAGE
from engine.operations.convert.report import ConvertedModel, ConvertReport
from engine.operations.convert.request import ConvertRequest
from engine.operations.filters import Filters
from engine.operations.fp8 import as_saved
from engine.operations.inputs import Opened
from engine.operations.merge.dense.names import is_schedule
from engine.operations.model_files import model_files
from engine.operations.outputs import assemble_plan
from engine.operations.record import record_of
from engine.options import flag_of

# Averaged weights, an optimizer's state and a VAE's discriminator, none of which sampling reads.
_TRAINING_STATE = re.compile(r"(first_stage_model\.|vae[./])?(model_ema|loss|optimizer\w*)\.")
_FOR_LORAS = ("rank", "energy", "strength", "blocks", "names")


def _can_be_cast(name: str, tensor: StoredTensor) -> bool:
    """Noise schedules and positions need all their digits."""
    is_exact = is_schedule(name) or is_marker(name) or name.endswith("position_ids")
    return tensor.dtype in STORAGE and not is_exact


def plan_model(request: ConvertRequest, opened: Opened) -> Plan[ConvertReport]:
    [source] = opened.inputs
    for option in _FOR_LORAS:
        if option in request.given():
            raise StudioError(
                f"{source.model.path}: is {DESCRIPTIONS[source.identity.kind]}, and "
                f"{flag_of(option)} is for LoRAs. Leave that option out."
            )
    rules = request.layers
    filters = Filters(exclude=rules.exclude, discard=rules.discard, glob=rules.glob)
    tensors: list[TensorSpec] = []
    steps: list[Step] = []
    left_out, excluded = {}, set()
    taken = {name: tensor for name, (tensor, _) in opened.taken.items()}
    for name, tensor in (source.model.tensors | taken).items():
        verdict = filters.verdict([name])
        if verdict == "exclude":
            excluded.add(name)
        elif verdict or (request.prune and _TRAINING_STATE.match(name)):
            left_out[name] = "discarded" if verdict else "pruned"
            continue
        dtype = tensor.dtype
        if not verdict and _can_be_cast(name, tensor):
            dtype = request.saving.dtype_for([tensor])
        tensors.append(TensorSpec(name, dtype, tensor.shape))
        is_same = dtype == tensor.dtype
        steps.append(Copy.of(name, tensor) if is_same else Convert(name, tensor, dtype))
    if not tensors:
        raise StudioError(f"{source.model.path}: no tensor would be left. Narrow the patterns.")
    opened.warnings += filters.warnings()
    if request.prune and "pruned" not in left_out.values():
        opened.warnings.append(f"{source.model.name} has nothing to prune.")
    saved, writing, options = as_saved(opened, tensors, steps, spared=frozenset(excluded))
    dtypes = {tensor.name: tensor.dtype for tensor in saved}
    summary = ConvertedModel(
        dtypes=Counter(dtypes[tensor.name] for tensor in tensors),
        taken=Counter(file for name, (_, file) in opened.taken.items() if name in dtypes),
        left_out=left_out,
    )

    def report(destination: Destination) -> ConvertReport:
        return ConvertReport(
            source=source.model.name,
            output=destination.path.resolve().name,
            output_bytes=sum(destination.sizes.values()),
            model=summary,
            warnings=opened.warnings,
        )

    layout = model_files(opened, saved, record_of(opened, "convert"))
    return assemble_plan(opened, layout, writing, report, options)
