"""Every merge method. The command line, the API, the app and the report learn of them here."""

from engine.methods.add_difference import AddDifference
from engine.methods.cwb.method import Components, Cwb
from engine.methods.dare import Dare, DareTies
from engine.methods.delta import DeltaBlend
from engine.methods.linear import Linear
from engine.methods.protocol import InputKind, Method
from engine.methods.slerp import Slerp
from engine.methods.spectral import Spectral
from engine.methods.stack import Stack
from engine.methods.ties import Ties

# Where none is named, the first that takes the inputs and the options is used.
_METHODS: list[type[Method]] = [
    Cwb,
    Linear,
    Slerp,
    AddDifference,
    Ties,
    Dare,
    DareTies,
    Spectral,
    Components,
    DeltaBlend,
    Stack,
]
METHODS = {method.name: method for method in _METHODS}


def methods_for(kind: InputKind) -> list[type[Method]]:
    """The default comes first."""
    return [method for method in _METHODS if kind in method.kinds]
