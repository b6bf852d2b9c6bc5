"""Groups of options. They are composed in the code, and flat for users: one name an option."""

from collections.abc import Mapping
from functools import cache
from inspect import isclass
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python


def _one_a_line(entries: tuple[str, ...]) -> tuple[str, ...]:
    lines = (line.strip() for entry in entries for line in entry.splitlines())
    return tuple(line for line in lines if line)


Lines = Annotated[tuple[str, ...], AfterValidator(_one_a_line)]


def flag_of(option: str) -> str:
    """As the command line spells it."""
    return "--" + option.replace("_", "-")


def tidy_choices(kind: Any, value: Any) -> Any:
    """Lower and strip whatever `kind` takes as one of several choices, so "Mean " is "mean"."""
    if get_origin(kind) is Literal and isinstance(value, str):
        return value.strip().lower()
    if get_origin(kind) is tuple and isinstance(value, list):
        return [tidy_choices(get_args(kind)[0], item) for item in value]
    if isclass(kind) and issubclass(kind, BaseModel) and isinstance(value, dict):
        kinds = {name: field.annotation for name, field in kind.model_fields.items()}
        return {name: tidy_choices(kinds.get(name), item) for name, item in value.items()}
    for alternative in get_args(kind):
        value = tidy_choices(alternative, value)
    return value


class Options(BaseModel):
    """A field that is itself an `Options` is a part, whose options are given beside the others."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    @cache
    def _parts(cls) -> dict[str, type["Options"]]:
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name: k for name, k in kinds.items() if isclass(k) and issubclass(k, Options)}

    @classmethod
    @cache
    def option_fields(cls) -> dict[str, FieldInfo]:
        """Every option with its type, default and help, those of the parts included."""
        fields: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            part = cls._parts().get(name)
            fields |= part.option_fields() if part else {name: field}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _gather_parts(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        own, parts = dict(given), {}
        for name, part in cls._parts().items():
            taken = {option: own.pop(option) for option in part.option_fields() if option in own}
            parts[name] = part.model_validate(taken)
        return parts | tidy_choices(cls, own)

    def options(self) -> dict[str, Any]:
        """Every option's value, by its name."""
        values: dict[str, Any] = {}
        for name, value in self:
            values |= value.options() if name in self._parts() else {name: value}
        return values

    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        fields = self.option_fields()
        return {name: v for name, v in self.options().items() if v != fields[name].default}

    def serialised(self) -> dict[str, Any]:
        """The options as JSON values, from which `model_validate` makes them again."""
        values: dict[str, Any] = to_jsonable_python(self.options())
        return values

    def with_options(self, **changes: Any) -> Self:
        """A copy with these values, which are not validated."""
        update = {name: value for name, value in changes.items() if name in type(self).model_fields}
        update |= {name: getattr(self, name).with_options(**changes) for name in self._parts()}
        return self.model_copy(update=update)
