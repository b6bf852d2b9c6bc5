"""Listing every input's tensors under the names that the result has, which are Model A's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.families.kinds import COMPANION_PREFIXES, DENOISER_PREFIXES
from engine.families.layout import is_marker
from engine.files.header import StoredTensor
from engine.operations.inputs import Input
from engine.operations.matching import find_weights

EMA_PREFIX = "model_ema."

# Each line holds interchangeable prefixes. Where one starts with another, the longer comes first.
_ALIASES = (
    ("first_stage_model.", "vae."),
    ("cond_stage_model.transformer.text_model.", "cond_stage_model.transformer."),
)
_SCHEDULES = (
    *("betas", "alphas_cumprod", "alphas_cumprod_prev", "log_one_minus_alphas_cumprod"),
    *("posterior_variance", "posterior_log_variance_clipped", "posterior_mean_coef1"),
    *("posterior_mean_coef2", "sqrt_alphas_cumprod", "sqrt_one_minus_alphas_cumprod"),
    *("sqrt_recip_alphas_cumprod", "sqrt_recipm1_alphas_cumprod", "logvar"),
    *("model.model_sampling.sigmas", "denoiser.sigmas"),
)


@dataclass
class Aligned:
    """One input. `own` has what no earlier input has: by the result's name, its own name.

    An input in `other_naming` adds nothing to the result, where its names would mean nothing. Its
    `own` tensors are not among `tensors`.
    """

    source: Input
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    own: dict[str, str] = field(default_factory=dict)
    other_naming: bool = False

    @property
    def left_out(self) -> dict[str, StoredTensor]:
        names = self.own.values() if self.other_naming else ()
        return {name: self.source.model.tensors[name] for name in names}

    def lacked_by(self, other: "Aligned") -> dict[str, str]:
        """The weights that this input has brought to the result, and `other` does not have."""
        own = {} if self.other_naming else self.own
        return {n: own[n] for n in own if n not in other.tensors and is_weight(n)}


def is_weight(name: str) -> bool:
    """Markers, schedules and the averages that training keeps are not the model's weights."""
    return not (is_marker(name) or is_schedule(name) or name.startswith(EMA_PREFIX))


def is_schedule(name: str) -> bool:
    return name in _SCHEDULES


def _prefix_in_use(source: Input, prefixes: tuple[str, ...]) -> str | None:
    names = source.model.tensors
    return next((p for p in prefixes if any(name.startswith(p) for name in names)), None)


def _respell(source: Input, anchor: Input) -> dict[str, str]:
    """An input's names, by those that they have, or would have, under the anchor's prefixes."""
    tensors, known = source.model.tensors, anchor.model.tensors
    renamed: dict[str, str] = {}
    for prefixes in _ALIASES:
        old, new = _prefix_in_use(source, prefixes), _prefix_in_use(anchor, prefixes)
        if old and new and old != new:
            renamed |= {n: new + n.removeprefix(old) for n in tensors if n.startswith(old)}
    old, new = (_prefix_in_use(side, DENOISER_PREFIXES) or "" for side in (source, anchor))
    if old != new:
        for name in tensors:
            # Without a prefix, the denoiser is whatever belongs to nothing else.
            is_denoiser = old or (is_weight(name) and not name.startswith(COMPANION_PREFIXES))
            if name.startswith(old) and (is_denoiser or new + name in known):
                renamed[name] = new + name.removeprefix(old)
    # A name that the anchor has needs no other, and none may take another tensor's place.
    return {
        name if name in known or renamed.get(name, name) in tensors else renamed[name]: name
        for name in tensors
    }


def _take_from_tables(current: Aligned, earlier: Aligned) -> None:
    """Find what `earlier` has and `current` seems to lack among the latter's own tensors."""
    wanted = earlier.lacked_by(current) if current.own else {}
    spare = [name for name in current.own.values() if is_weight(name)] if wanted else []
    if not spare:
        return  # the usual case, in which no table is looked at
    found, used = find_weights(earlier.source, wanted.values(), current.source, spare)
    current.tensors |= {name: found[own] for name, own in wanted.items() if own in found}
    current.own = {name: own for name, own in current.own.items() if own not in used}
    current.other_naming |= bool(found)


def align(inputs: Sequence[Input]) -> list[Aligned]:
    """Match each input with those before it: by name, and what is left by the family's table."""
    aligned: list[Aligned] = []
    known: set[str] = set()
    for source in inputs:
        current, stored = Aligned(source), source.model.tensors
        current.other_naming = source.model.is_pipeline != inputs[0].model.is_pipeline
        for name, own in _respell(source, inputs[0]).items():
            if name in known:
                current.tensors[name] = stored[own]
            else:
                current.own[name] = own
        for earlier in aligned:
            _take_from_tables(current, earlier)
        if not current.other_naming:
            current.tensors |= {name: stored[own] for name, own in current.own.items()}
            known.update(current.own)
        aligned.append(current)
    return aligned
