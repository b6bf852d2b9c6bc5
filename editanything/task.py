"""An edit as a task. Torch and diffusers are imported only to run it."""

import time
from dataclasses import dataclass

from editanything.plan import EditPlan
from editanything.report import describe_edit
from engine.files.publish import Destination
from engine.files.reader import check_unchanged
from engine.progress import Progress, Watcher
from engine.reports.report import Run
from engine.reports.section import Document


@dataclass(frozen=True)
class EditTask:
    plan: EditPlan

    @property
    def destination(self) -> Destination:
        return self.plan.destination

    def preview(self) -> Document:
        return describe_edit(self.plan.report)

    def run(self, watch: Watcher) -> Document:
        started, plan = time.perf_counter(), self.plan
        lora, module = plan.adapters.lora, plan.adapters.module
        watch(Progress("Starting"))
        from editanything.runtime.editor import shared_editor

        with plan.destination.staged() as parts:
            notes = shared_editor().edit(plan, parts[plan.destination.path], watch)
            check_unchanged(
                plan.base.model.stamps | lora.stamps | (module.stamps if module else {})
            )
            plan.destination.publish(parts)
        found = {"reused": tuple(notes.reused), "warnings": plan.report.warnings + notes.warnings}
        run = Run(seconds=time.perf_counter() - started)
        return describe_edit(plan.report.model_copy(update={"run": run, **found}))
