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
from benchmarks.quality_model import LanguageModel, Trained
from benchmarks.quality_texts import CHOOSING, REPORTING, Texts
from engine.methods.cwb.settings import load_menu

Cell = tuple[mergers.Size, int]
Scores = dict[Cell, list[float]]  # the mean share kept, once for each seed
Merger = Callable[[Sequence[Path], Path], mergers.Merged]

_CHOOSING_SEEDS, _REPORTING_SEEDS = (0, 0, 0), (0, 1, 2)
_COUNTS = (2, 3, 5)
_SIZES: tuple[mergers.Size, ...] = ("equal", "full")
_CELLS = list(product(_SIZES, _COUNTS))
_COLUMNS = [f"{count}, {size} rank" for size, count in _CELLS]
_TSV_SIZES = (0.85, 1, 1.15, 1.3)
_DELTA_BETAS = (0, 1)
_RESCALING_PRESET = "even_mean_rn_softcb"


@dataclass(frozen=True)
class _Trial:
    """One set of texts, with a LoRA for each text and seed."""

    model: LanguageModel
    loras: list[list[Trained]]  # by seed
    scratch: Path

    def score(self, merge: Merger) -> Scores:
        scores: Scores = defaultdict(list)
        for count, (turn, loras) in product(_COUNTS, enumerate(self.loras)):
            # Each turn starts two texts further on, so that every text is in some pair.
            chosen = sorted((2 * turn + i) % len(loras) for i in range(count))
            group = [loras[i] for i in chosen]
            for size, factors in merge([lora.folder for lora in group], self.scratch).items():
                shares = (self.model.share_kept(factors, lora) for lora in group)
                scores[size, count].append(mean(shares))
        return dict(scores)

    def row(self, label: str, merge: Merger) -> Scores:
        scores = self.score(merge)
        cells = [
            f"{mean(scores[cell]):.3f} ± {stdev(scores[cell]):.3f}" if cell in scores else ""
            for cell in _CELLS
        ]
        print_row(label, *cells)
        return scores


def _train(
    title: str, texts: Texts, seeds: Sequence[int], model: LanguageModel, scratch: Path
) -> _Trial:
    loras = [[model.learn(name, seed) for name in texts] for seed in seeds]
    print_heading(f"{title}: held-out loss, nats a token", ["Text", "Base", "With its LoRA"])
    for runs in zip(*loras, strict=True):
        base, own = mean(run.base_loss for run in runs), mean(run.own_loss for run in runs)
        print_row(runs[0].text, f"{base:.2f}", f"{own:.2f}")
    return _Trial(model, loras, scratch)


def _choose(trial: _Trial) -> None:
    print_heading("Choosing texts: share kept", ["Merge", *_COLUMNS])
    trial.row("`spectral`", partial(mergers.by_deltas, method="spectral"))
    trial.row("TSV-Merge, scale 1/√n", partial(mergers.tsv, size=1))
    plain = load_menu("delta")["even_mean"].settings()
    for beta in _DELTA_BETAS:
        config = plain.model_copy(update={"diversity_beta": beta})
        merge = partial(mergers.by_deltas, method="delta", config=config)
        trial.row(f"`delta`, beta {beta}", merge)


def _report(trial: _Trial) -> None:
    print_heading("Reporting texts: share kept", ["Merge", *_COLUMNS])
    ours = trial.row("`spectral`", partial(mergers.by_deltas, method="spectral"))
    tsv = [
        trial.row(f"TSV-Merge, scale {size}/√n", partial(mergers.tsv, size=size))
        for size in _TSV_SIZES
    ]
    delta = partial(mergers.by_deltas, method="delta")
    trial.row("`delta`, the mean", delta)
    trial.row(f"`delta`, `{_RESCALING_PRESET}`", partial(delta, preset=_RESCALING_PRESET))
    trial.row("`components`", mergers.components)
    trial.row("`stack`, strength 1", partial(mergers.by_deltas, method="stack"))
    trial.row("PEFT `linear`", partial(mergers.peft, combination="linear", averaged=True))
    trial.row("PEFT `ties_svd`", partial(mergers.peft, combination="ties_svd", averaged=False))

    print_heading("Reporting texts: `spectral` against TSV-Merge's best", ["Measure", *_COLUMNS])
    leads = []
    for cell in _CELLS:
        best = max((scores[cell] for scores in tsv), key=mean)
        by_seed = [own - other for own, other in zip(ours[cell], best, strict=True)]
        leads.append(f"{mean(by_seed):+.3f} ({sum(lead > 0 for lead in by_seed)}/{len(by_seed)})")
    print_row("lead (seeds ahead)", *leads)


def shares_kept(bench: Bench) -> None:
    texts = {name: read() for name, read in (CHOOSING | REPORTING).items()}
    model = LanguageModel(bench.scratch.with_name("quality"), texts)
    _choose(_train("Choosing texts", CHOOSING, _CHOOSING_SEEDS, model, bench.scratch))
    _report(_train("Reporting texts", REPORTING, _REPORTING_SEEDS, model, bench.scratch))
