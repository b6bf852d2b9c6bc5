"""How much of what each LoRA learned survives a merge."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean, stdev

from benchmarks import quality_mergers as mergers
from benchmarks.harness import Bench, print_heading, print_row
from benchmarks.quality_candidates import TSV_SCALES, candidates
from benchmarks.quality_model import LanguageModel, Trained
from benchmarks.quality_texts import CHOOSING, REPORTING, Texts

Cell = tuple[mergers.Size, int]
Scores = dict[Cell, list[float]]  # the mean share kept, once for each seed
Merger = Callable[[Sequence[Path], Path], mergers.Merged]

_SEEDS = range(3)
_COUNTS = (2, 3, 5)
_SIZES: tuple[mergers.Size, ...] = ("equal", "full")
_CELLS = list(product(_SIZES, _COUNTS))
_COLUMNS = [f"{count}, {size} rank" for size, count in _CELLS]
_DENSE_PRESET = "varied_mean_rn_softcb"
_PEFT = ("linear", "cat", "svd", "ties_svd", "dare_ties_svd")


@dataclass(frozen=True)
class _Trial:
    """One set of texts, with a LoRA for each text and seed."""

    model: LanguageModel
    loras: list[list[Trained]]  # by seed
    scratch: Path

    def score(self, merge: Merger) -> Scores:
        scores: Scores = defaultdict(list)
        for count, (seed, loras) in product(_COUNTS, enumerate(self.loras)):
            # Each seed starts two texts further on, so that every text is in some pair.
            group = [loras[(2 * seed + i) % len(loras)] for i in range(count)]
            for size, factors in merge([lora.folder for lora in group], self.scratch).items():
                shares = (self.model.share_kept(factors, lora) for lora in group)
                scores[size, count].append(mean(shares))
        return dict(scores)


def _train(title: str, texts: Texts, model: LanguageModel, scratch: Path) -> _Trial:
    loras = [[model.learn(name, read(), seed) for name, read in texts.items()] for seed in _SEEDS]
    print_heading(f"{title}: held-out loss, nats a token", ["Text", "Base", "With its LoRA"])
    for runs in zip(*loras, strict=True):
        base, own = mean(run.base_loss for run in runs), mean(run.own_loss for run in runs)
        print_row(runs[0].text, f"{base:.2f}", f"{own:.2f}")
    return _Trial(model, loras, scratch)


def _cells(scores: Scores) -> list[str]:
    return [
        f"{mean(scores[cell]):.3f} ± {stdev(scores[cell]):.3f}" if cell in scores else ""
        for cell in _CELLS
    ]


def _choose(trial: _Trial) -> float:
    """Print every candidate's figures, and return the best scale for TSV-Merge."""

    def overall(label: str, merge: Merger) -> float:
        scores = trial.score(merge)
        result = mean(map(mean, scores.values()))
        print_row(label, *_cells(scores), f"{result:.3f}")
        return result

    print_heading("Choosing texts: share kept", ["Settings", *_COLUMNS, "Mean"])
    for label, settings in candidates().items():
        overall(label, partial(mergers.delta, config=settings))
    return max(
        TSV_SCALES,
        key=lambda scale: overall(f"TSV-Merge, scale {scale}", partial(mergers.tsv, scale=scale)),
    )


def _peft_at_its_best(trial: _Trial, combination: str) -> Scores:
    averaged, summed = (
        trial.score(partial(mergers.peft, combination=combination, averaged=averaged))
        for averaged in (True, False)
    )
    best = {cell: max(averaged[cell], summed[cell], key=mean) for cell in averaged}
    marks = [" †" if best.get(cell) != averaged.get(cell) else "" for cell in _CELLS]
    print_row(f"PEFT `{combination}`", *map(str.__add__, _cells(best), marks))
    return best


def _compare(label: str, ours: Scores, peft: Sequence[Scores], tsv: Scores) -> None:
    leads, losses = [], []
    for cell in _CELLS:
        best = max((scores[cell] for scores in peft if cell in scores), key=mean)
        by_seed = [own - other for own, other in zip(ours[cell], best, strict=True)]
        leads.append(f"{mean(by_seed):+.3f} ({sum(lead > 0 for lead in by_seed)}/{len(by_seed)})")
        losses.append(f"{(1 - mean(ours[cell])) / (1 - max(mean(best), mean(tsv[cell]))):.2f}")
    print_row(label, "lead over PEFT's best (seeds ahead)", *leads)
    print_row("", "share lost, over the best rival's", *losses)


def _report(trial: _Trial, tsv_scale: float) -> None:
    def row(label: str, merge: Merger) -> Scores:
        scores = trial.score(merge)
        print_row(label, *_cells(scores))
        return scores

    print_heading("Reporting texts: share kept", ["Merge", *_COLUMNS])
    row("`components`", mergers.components)
    deltas: dict[str, Merger] = {
        "`delta`, default": mergers.delta,
        f"`delta`, `{_DENSE_PRESET}`": partial(mergers.delta, preset=_DENSE_PRESET),
    }
    ours = {label: row(label, merge) for label, merge in deltas.items()}
    row("`stack`, strength 1", partial(mergers.stack, averaged=False))
    row("`stack`, strength 1/n", partial(mergers.stack, averaged=True))
    peft = [_peft_at_its_best(trial, combination) for combination in _PEFT]
    tsv = row(f"TSV-Merge, scale {tsv_scale}", partial(mergers.tsv, scale=tsv_scale))
    print("\nPEFT has the better of weights 1/n and 1 in each cell. † marks 1.")
    print_heading("Reporting texts: `delta` against its rivals", ["Merge", "Measure", *_COLUMNS])
    for label, scores in ours.items():
        _compare(label, scores, peft, tsv)


def shares_kept(bench: Bench) -> None:
    model = LanguageModel(bench.scratch.with_name("quality"))
    tsv_scale = _choose(_train("Choosing texts", CHOOSING, model, bench.scratch))
    _report(_train("Reporting texts", REPORTING, model, bench.scratch), tsv_scale)
