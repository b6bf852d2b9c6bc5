"""Charts as points. `assets/chart.html` draws them as SVG, so a report needs no script or image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

Point = tuple[float, float]

LEFT, RIGHT, TOP, BOTTOM = 52, 552, 8, 168  # of the plot, in the drawing's units
_MOST_POINTS = 1000  # of a series


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "Axis":
        """Round ticks. A span is never so narrow that rounding noise looks like a trend."""
        low, high = min(values, default=0), max(values, default=1)
        rough = max(high - low, 0.004) / 5
        if all(value == int(value) for value in values) and high - low >= 1:
            rough = max(rough, 1)
        power = 10 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if first == last:
            first, last = first - 1, last + 1
        return cls([round(number * step, 9) for number in range(first, last + 1)], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    """With `names`, x counts through them and each series is a line."""

    title: str
    x_label: str
    series: Mapping[str, Sequence[Point]]
    names: Sequence[str] = ()

    @classmethod
    def over(
        cls, title: str, names: Sequence[str], series: Mapping[str, Sequence[float | None]]
    ) -> "Chart":
        drawn = range(0, len(names), 1 + len(names) // _MOST_POINTS)
        points = {
            label: [(x, y) for x in drawn if (y := values[x]) is not None]
            for label, values in series.items()
        }
        return cls(title, "", points, names)

    def axes(self) -> tuple[Axis, Axis]:
        points = [point for series in self.series.values() for point in series]
        across = Axis.around([x for x, _ in points], LEFT, RIGHT)
        if self.names:
            across = Axis([-0.5, len(self.names) - 0.5], LEFT, RIGHT)
        return across, Axis.around([y for _, y in points], BOTTOM, TOP)

    def drawn(self, across: Axis, up: Axis) -> Iterator[tuple[str, list[Point]]]:
        for label, points in self.series.items():
            kept = points[:: 1 + len(points) // _MOST_POINTS]
            yield label, [(across.place(x), up.place(y)) for x, y in kept]
