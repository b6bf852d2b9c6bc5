"""Every merge method. The command line, the API, the app and the report learn of them here."""

from engine.methods.cwb.method import Components, Cwb
from engine.methods.delta import DeltaBlend
from engine.methods.linear import Linear
from engine.methods.protocol import InputKind, Method
from engine.methods.spectral import Spectral
from engine.methods.stack import Stack

# Where none is named, the first that takes the inputs and the options is used.
_METHODS: list[type[Method]] = [
    Cwb,
    Linear,
    Spectral,
    Components,
    DeltaBlend,
    Stack,
]
METHODS = {method.name: method for method in _METHODS}


def methods_for(kind: InputKind) -> list[type[Method]]:
    """The default comes first."""
    return [method for method in _METHODS if kind in method.kinds]
