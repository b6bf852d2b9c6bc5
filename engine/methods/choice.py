"""The part of a request that names a method, and holds the options of any of them."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, create_model

from engine.methods.cwb.method import Components, Cwb, CwbMethod
from engine.methods.cwb.settings import load_menu
from engine.methods.protocol import BaseOption, InputKind, Method
from engine.methods.registry import METHODS, methods_for
from engine.methods.strengths import StrengthOptions
from engine.options import flag_of

# Options outside this part that not every method takes.
WEIGHTS, ZEROS, NEGATIVE = "weight", "mismatch zeros", "weight under 0"
WEIGHT_RULES = "weight_for"

_KINDS = {"dense": "models", "lora": "LoRAs", "embedding": "embeddings"}


def takes(method: type[Method], option: str) -> bool:
    outside = {
        WEIGHTS: method.takes_weights,
        WEIGHT_RULES: method.takes_weights,
        ZEROS: method.takes_zeros,
        NEGATIVE: method.takes_negative_weights,
    }
    return outside.get(option, option in method.model_fields)


def _kinds_of(methods: Collection[type[Method]]) -> str:
    return " or ".join(dict.fromkeys(_KINDS[kind] for method in methods for kind in method.kinds))


def _check_options(method: type[Method], options: Collection[str]) -> None:
    for option in options:
        if takes(method, option):
            continue
        takers = [other for other in METHODS.values() if takes(other, option)]
        alike = [other.name for other in takers if set(other.kinds) & set(method.kinds)]
        if not alike:
            raise ValueError(f"{flag_of(option)} is for {_kinds_of(takers)}. Leave that option out")
        raise ValueError(
            f"{flag_of(option)} is not for --method {method.name}; "
            f"use --method {' or '.join(alike)}"
        )


class _Choice(BaseOption, StrengthOptions):
    """Which method it is may depend on the kind of the inputs, which only their headers show."""

    method: str

    def check(self, outside: Collection[str]) -> None:
        """Raise `ValueError` if the named method does not take an option, whatever the inputs."""
        if self.method in METHODS and self.method != Cwb.name:
            _check_options(METHODS[self.method], [*self._values(), *outside])
        elif NEGATIVE in outside:
            _check_options(Cwb, [NEGATIVE])

    def choose(self, kind: InputKind, outside: Collection[str]) -> Method:
        """The method for this kind of input, with its options. Raises `ValueError`."""
        options = [*self._values(), *outside]
        method = self._named(kind) or self._implied(kind, options)
        if kind not in method.kinds:
            raise ValueError(
                f"--method {method.name} is for {_kinds_of([method])}. Leave that option out"
            )
        _check_options(method, options)
        if method.needs_base and self.base is None:
            raise ValueError(
                f"{method.name} needs --base, the model that the inputs were trained from"
            )
        return method.model_validate(self._values())

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in self.given().items() if name != "method"}

    def _named(self, kind: InputKind) -> type[Method] | None:
        if self.method == Cwb.name and kind == "lora":
            return Components  # as in the ComfyUI nodes
        return METHODS.get(self.method)

    def _implied(self, kind: InputKind, options: Collection[str]) -> type[Method]:
        methods, preset = methods_for(kind), self._values().get("preset")
        implied = [method for method in methods if set(method.implied_by) & set(options)]
        fitting = [method for method in methods if all(takes(method, name) for name in options)]
        if kind == "dense":  # a density or a seed does not say which method is meant
            fitting = []
        with_preset = [
            method
            for method in fitting
            if issubclass(method, CwbMethod) and preset in load_menu(method.menu_for(kind))
        ]
        return (implied or with_preset or fitting or methods)[0]


def _fields() -> dict[str, Any]:
    purposes = " ".join(f"{method.name} {method.purpose}." for method in METHODS.values())
    name = Field("auto", description=f"auto goes by the inputs and the options. {purposes}")
    fields: dict[str, Any] = {"method": (Literal[("auto", *METHODS)], name)}
    for method in METHODS.values():
        fields |= {name: (field.annotation, field) for name, field in method.model_fields.items()}
    return fields


if TYPE_CHECKING:
    MethodChoice = _Choice
else:
    MethodChoice = create_model("MethodChoice", __base__=_Choice, **_fields())
