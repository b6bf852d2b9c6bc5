"""What the planners of a merge work from."""

from typing import Any

from engine.execution.plan import RunOptions
from engine.methods.choice import MethodChoice
from engine.methods.cwb.method import CwbMethod
from engine.methods.cwb.settings import Settings
from engine.methods.protocol import Method
from engine.operations.filters import Filters
from engine.operations.inputs import Opened
from engine.operations.merge.request import LayerRules
from engine.operations.record import record_of
from engine.operations.rules import Rules
from engine.recipes import Record


class Merge:
    """A merge's open inputs, its resolved method, and its layer rules."""

    def __init__(
        self,
        opened: Opened,
        method: Method,
        rules: LayerRules,
        options: RunOptions | None = None,
        stated_kind: str = "auto",
    ) -> None:
        self.opened, self.inputs, self.warnings = opened, opened.inputs, opened.warnings
        self.method, self.options, self.stated_kind = method, options or RunOptions(), stated_kind
        self.lead = next(source for source in self.inputs if not source.is_faint)
        self.saving, self.force = opened.request.saving, opened.request.reading.force
        self.mismatch = rules.mismatch
        self.ranks: dict[str, int] = {}  # to cut a LoRA's layers to, by their roots in the result
        self.filters = Filters(exclude=rules.exclude, discard=rules.discard, glob=rules.glob)
        self.weight_rules = Rules("weight", lambda *_: {})  # none, unless the planner sets some
        given = opened.request.options()
        if given.get("preset") and given.get("config"):
            self.warnings.append(f"The configuration replaces the preset {given['preset']}.")

    @property
    def preset(self) -> str | None:
        return self.method.preset if isinstance(self.method, CwbMethod) else None

    @property
    def settings(self) -> Settings | None:
        return self.method.settings if isinstance(self.method, CwbMethod) else None

    def method_options(self) -> dict[str, Any]:
        """For the report: those that are set, with files by their names, but not the settings."""
        recorded = self.record().options
        names = type(self.method).model_fields.keys() - {"config"}
        return {name: value for name, value in recorded.items() if name in names}

    def record(self, operation: str = "merge", **resolved: object) -> Record:
        """With the method in force and its twelve settings, and of other methods nothing."""
        options = dict.fromkeys(MethodChoice.option_fields()) | self.method.options()
        options |= {"preset": None, "sweep": None, "sweep_grid": None}
        if operation == "merge":
            options["method"] = self.method.name
        return record_of(self.opened, operation, **options, **resolved)
