"""The level of a quota's meter through one period, split by what used it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from ctxlens_tui.feeds.cost.usage_report import EXTERNAL_NAME
from ctxlens_tui.feeds.quota.periods import QuotaPeriod, Step

MAX_PROJECT_LAYERS = 5
OTHER_PROJECTS_NAME = "other projects"


class TimedUse(NamedTuple):
    """The percentage that one request used, or one increase that no local request explains."""

    at: float
    percent: float
    project: str | None  # its label; None for external use


class Layer(Struct, frozen=True):
    name: str
    percent: float  # all that it used in the period, including before a fall of the meter
    is_project: bool = False


class QuotaCurve(Struct, frozen=True):
    layers: list[Layer]  # from bottom to top. Empty for the meter's own readings, which have one level at each time
    times: list[float]  # sorted
    levels: list[tuple[float, ...]]  # of each layer, from the corresponding time on

    def get_levels(self, at: float) -> tuple[float, ...]:
        index = bisect_right(self.times, at)
        return self.levels[index - 1] if index else (0.0,) * max(1, len(self.layers))


def build_meter_curve(period: QuotaPeriod) -> QuotaCurve:
    return QuotaCurve([], [step.at for step in period.steps], [(step.after,) for step in period.steps])


def build_project_curve(period: QuotaPeriod, uses: list[TimedUse]) -> QuotaCurve:
    """Return the running totals of `uses`. Where the meter of `period` fell, every layer falls in proportion."""
    layers, layer_indices = _assign_layers(uses)
    falls = [step for step in period.steps if step.after < step.before]
    curve, levels = QuotaCurve(layers, [], []), [0.0] * len(layers)
    events: list[Step | TimedUse] = [*falls, *uses]
    for event in sorted(events, key=lambda event: event.at):
        if isinstance(event, TimedUse):
            levels[layer_indices[event.project]] += event.percent
        elif (total := sum(levels)) > event.after:
            levels = [level * event.after / total for level in levels]
        curve.times.append(event.at)
        curve.levels.append(tuple(levels))
    return curve


def sum_uses_since(period: QuotaPeriod, uses: Iterable[TimedUse], since: float) -> float:
    """Return the total of `uses` from `since` on, without external use that may have happened earlier."""
    known_from = next((step.at for step in period.steps if step.before_at < since <= step.at), since)
    return sum(use.percent for use in uses if use.at >= (known_from if use.project is None else since))


def _assign_layers(uses: list[TimedUse]) -> tuple[list[Layer], dict[str | None, int]]:
    """Return the layers (the largest projects, the other projects, external use) and each project's layer index."""
    totals: dict[str | None, float] = defaultdict(float)
    for use in uses:
        totals[use.project] += use.percent
    projects = sorted((project for project in totals if project is not None), key=lambda project: -totals[project])
    layers = [Layer(project, totals[project], is_project=True) for project in projects[:MAX_PROJECT_LAYERS]]
    indices: dict[str | None, int] = {project: min(rank, MAX_PROJECT_LAYERS) for rank, project in enumerate(projects)}
    if others := projects[MAX_PROJECT_LAYERS:]:
        layers.append(Layer(OTHER_PROJECTS_NAME, sum(totals[project] for project in others)))
    if None in totals:
        indices[None] = len(layers)
        layers.append(Layer(EXTERNAL_NAME, totals[None]))
    return layers, indices
