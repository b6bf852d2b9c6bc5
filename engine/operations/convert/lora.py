"""Converting a LoRA, as a stack of one."""

from collections import ChainMap
from dataclasses import replace

from engine.execution.plan import Plan
from engine.execution.survey import survey
from engine.methods.stack import Stack
from engine.operations.convert.report import ConvertReport
from engine.operations.convert.request import ConvertRequest
from engine.operations.inputs import Opened
from engine.operations.merge.context import Merge
from engine.operations.merge.lora.plan import plan_lora
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.merge.request import LayerRules
from engine.operations.record import record_of
from engine.operations.strengths import Strengths
from engine.progress import Watcher


def _plan(request: ConvertRequest, opened: Opened, ranks: dict[str, int]) -> Plan[ConvertReport]:
    opened = replace(opened, warnings=list(opened.warnings))
    method = Stack(rank=request.size.rank, strength=(request.strength,))
    merge = Merge(opened, method, LayerRules(**request.layers.options()))
    merge.ranks = ranks
    plan = plan_lora(
        merge,
        Strengths(method, opened.inputs[0].letter, glob=False, blocks=request.rules.blocks),
        request.naming.names,
        lambda names: record_of(opened, "convert", names=names),
    )
    return plan.reporting(ConvertReport.of)


def convert_lora(request: ConvertRequest, opened: Opened) -> Plan[ConvertReport]:
    """With an energy, the plan is the uncut one until the layers' spectra have been read."""
    plan, share = _plan(request, opened, {}), request.size.energy
    if not share:
        return plan

    def refine(watch: Watcher) -> Plan[ConvertReport]:
        ranks = survey(
            "Choosing ranks",
            lambda layer, space: layer.ranks_keeping(share, space),
            [step for step in plan.steps if isinstance(step, LoraLayer)],
            watch,
            plan.options.max_threads,
        )
        return _plan(request, opened, dict(ChainMap(*ranks)))

    return replace(plan, refine=refine)
