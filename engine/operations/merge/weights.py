"""Each input's weight in each layer, where `--weight-for` and `--blocks` set it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_uppercase

import numpy as np

from engine.errors import StudioError
from engine.families.blocks import LayerName
from engine.methods.add_difference import AddDifference
from engine.methods.cwb.priors import presence
from engine.methods.dare import Dare
from engine.methods.protocol import InputKind, Method
from engine.operations.inputs import Input
from engine.operations.merge.context import Merge
from engine.operations.merge.decisions import Decision
from engine.operations.merge.request import MergeRequest
from engine.operations.rules import ByLetter, Rules

Weights = Mapping[Input, float]


def check_lone_weight(method: Method, rule: str, weight: float) -> None:
    """Refuse a weight for the only input, where it would have no effect."""
    if weight not in {0, 1} and not isinstance(method, AddDifference | Dare):
        raise StudioError(
            f"With one input, {weight:g} for {rule} would act as 1, as {method.name} only weighs "
            "inputs against one another. To scale a difference, use --method add-difference."
        )


def _spread(method: Method, count: int, rule: str, numbers: Sequence[float]) -> ByLetter:
    """One number is B's share or, beside a base, the only input's weight."""
    weights = method.weights_for_share(numbers[0]) if len(numbers) == 1 < count else numbers
    if len(weights) != count:
        raise StudioError(
            f"Give {rule} one weight for each of the {count} inputs, not {len(numbers)}."
        )
    if min(weights) < 0 and not method.takes_negative_weights:
        wanted = "weights of 0 or more" if len(numbers) == count else "a share from 0 to 1"
        raise StudioError(
            f"Give {rule} {wanted}. --method {method.name} takes no weight under 0; for models, "
            "add-difference does."
        )
    if count == 1:
        check_lone_weight(method, rule, weights[0])
    if not any(weights) and not method.options().get("base"):
        raise StudioError(f"Give {rule} a weight above 0, or leave its layers out with --discard.")
    return dict(zip(ascii_uppercase, weights, strict=False))


def weight_rules(request: MergeRequest, method: Method, kind: InputKind) -> Rules:
    """The rules for weights. For LoRAs, `--blocks` is not among them, as it sets strengths."""
    options = request.rules
    if kind == "embedding" and options.given():
        raise StudioError("Embeddings have no layers. Leave out --weight-for and --blocks.")
    return Rules(
        "weight",
        partial(_spread, method, len(request.inputs)),
        patterns=options.weight_rules(),
        blocks=options.blocks if kind == "dense" else (),
        glob=request.layers.glob,
    )


def layer_weights(
    merge: Merge,
    spellings: Collection[str],
    layer: LayerName | None = None,
    noted_as: str | None = None,
) -> Weights:
    """Each input's weight in a layer. The arguments are those of `Rules.of_layer`."""
    ruled = merge.weight_rules.of_layer(spellings, layer, noted_as)
    return {source: ruled[source.letter] if ruled else source.prior for source in merge.inputs}


def fades(weights: Weights) -> Weights:
    """What each input's presence is under these weights."""
    return dict(zip(weights, presence(np.array([*weights.values()])).tolist(), strict=True))


def without_weightless(decision: Decision, weights: Weights) -> Decision:
    """The decision without its inputs of weight 0, which may leave it with no source."""
    idle = [source for source in weights if not weights[source]]
    if not idle:
        return decision
    sources = [source for source in decision.sources if weights[source]]
    reason = decision.reason
    if len(sources) < len(decision.sources) and not decision.mismatched:
        reason = f"with {', '.join(source.letter for source in idle)} at weight 0"
    return replace(decision, reason=reason, sources=sources, weightless=idle)
