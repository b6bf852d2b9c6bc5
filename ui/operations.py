"""The kinds of job, by the names that the command line, the app and its API give them."""

from typing import Any

from editanything.request import EditRequest
from editanything.split import SplitRequest, plan_split
from engine.execution.executor import PlannedTask
from engine.operations.bake.plan import plan_bake
from engine.operations.bake.report import describe_bake
from engine.operations.bake.request import BakeRequest
from engine.operations.coalesce.plan import plan_coalesce
from engine.operations.coalesce.request import CoalesceRequest
from engine.operations.convert.plan import plan_convert
from engine.operations.convert.report import describe_convert
from engine.operations.convert.request import ConvertRequest
from engine.operations.extract.plan import plan_extract
from engine.operations.extract.report import describe_extract
from engine.operations.extract.request import ExtractRequest
from engine.operations.merge.document import describe_merge
from engine.operations.merge.planner import file_merge, file_result
from engine.operations.merge.ratios import merge_task
from engine.operations.merge.request import MergeRequest
from engine.operations.push import PUSH
from engine.tasks import Operation, Task


def _plan_edit(request: EditRequest) -> Task:
    # Imported here, to spare the other commands the media libraries.
    from editanything.plan import plan_edit
    from editanything.task import EditTask

    return EditTask(plan_edit(request))


OPERATIONS: dict[str, Operation[Any]] = {
    "merge": Operation(MergeRequest, merge_task, file_merge),
    "coalesce": Operation(
        CoalesceRequest,
        lambda r: PlannedTask(plan_coalesce(r), describe_merge),
        lambda r: ("embedding", r.output),
    ),
    "bake": Operation(
        BakeRequest,
        lambda r: PlannedTask(plan_bake(r), describe_bake),
        lambda r: file_result(r.inputs, r.output),
    ),
    "convert": Operation(
        ConvertRequest,
        lambda r: PlannedTask(plan_convert(r), describe_convert),
        lambda r: file_result(r.inputs, r.output, names=r.naming.names),
    ),
    "extract": Operation(
        ExtractRequest,
        lambda r: PlannedTask(plan_extract(r), describe_extract),
        lambda r: ("lora", r.output),
    ),
    "split": Operation(SplitRequest, plan_split, lambda r: ("lora", r.output)),
    "edit": Operation(
        EditRequest,
        _plan_edit,
        lambda r: (None, r.output),
        default_settings={"model": "CONSENSUS_EDIT_MODEL", "lora": "CONSENSUS_EDIT_LORA"},
    ),
    "push": PUSH,
}
# The options that a command takes as arguments.
POSITIONAL = {"inputs": "INPUT...", "checkpoint": "CHECKPOINT", "recipe": "RECIPE"}
