"""Opening an operation's inputs."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from string import ascii_uppercase

import numpy as np

from engine.errors import StudioError
from engine.families.kinds import Identity, identify
from engine.files.header import StoredTensor
from engine.files.model import Model, open_model
from engine.files.quantisation import guard_quantisation
from engine.files.source import Location
from engine.methods.cwb.priors import presence
from engine.operations.request import FileRequest

_REMEDY = "Merge the FP16, BF16 or FP32 version or, for FP8 and int8, add --dequantize"


@dataclass(frozen=True, eq=False)
class Input:
    """A model that takes part."""

    letter: str
    model: Model
    identity: Identity
    prior: float
    presence: float = 1  # falls to 0 with a prior that is under a tenth of the largest

    @property
    def is_faint(self) -> bool:
        return self.presence < 1


@dataclass
class Opened:
    """A request with the headers of its inputs read. Planners add to `warnings`."""

    request: FileRequest
    inputs: list[Input]
    given_names: dict[Location, str]  # of those that take no part, too
    protected: list[Location]  # from being overwritten
    warnings: list[str]
    started: float
    also_read: list[Input] = field(default_factory=list)  # such as a base
    # What --take brings, by its name in the result: the tensor, and the name of its file.
    taken: dict[str, tuple[StoredTensor, str]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [source.model.name for source in self.inputs]

    def open_also(self, location: Location, label: str) -> Input:
        """Open a model that is read beside the inputs. `label` stands for it in reports."""
        self.also_read.append(self.admit(self.open(location), label))
        return self.also_read[-1]

    def open(self, location: Location) -> Model:
        model = open_model(location, gguf=self.request.options().get("dequantize", False))
        self.given_names[model.path] = model.name
        self.protected += [location, *(header.path for header in model.headers)]
        self.protected += model.side_files().values()
        return model

    def admit(self, model: Model, letter: str, weight: float = 1) -> Input:
        admitted = self.request.reading.admit(model)
        self.warnings += guard_quantisation(admitted, remedy=_REMEDY)
        return Input(letter, admitted, identify(admitted), weight)


def open_inputs(
    request: FileRequest,
    weights: Sequence[float] = (),
    at_strength_0: Collection[str] = (),
    *,
    weighed_by_layer: bool = False,
) -> Opened:
    """An input takes no part if its weight is 0, or its letter is in `at_strength_0`.

    With `weighed_by_layer`, one of weight 0 stays, as some layers may give it another."""
    opened = Opened(request, [], {}, [], [], time.perf_counter())
    models = [opened.open(path) for path in request.inputs]
    for letter, model, weight in zip(
        ascii_uppercase, models, weights or [1.0] * len(models), strict=False
    ):
        if not (weight or weighed_by_layer) or letter in at_strength_0:
            what = "strength" if letter in at_strength_0 else "weight"
            opened.warnings.append(f"{model.name} has {what} 0, and takes no part.")
            continue
        opened.inputs.append(opened.admit(model, letter, weight))
    if not any(source.prior for source in opened.inputs):
        raise StudioError("Every input has weight 0 or strength 0. Raise one of them.")
    presences = presence(np.abs([source.prior for source in opened.inputs])).tolist()
    opened.inputs = [replace(s, presence=p) for s, p in zip(opened.inputs, presences, strict=True)]
    return opened
