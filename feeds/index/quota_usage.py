"""Converts the usage that a query selects to percent of a quota."""

import sqlite3
from collections.abc import Iterable

from msgspec import Struct

from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.index.database import decode_blob
from ctxlens_tui.feeds.quota.attribution import ExternalUse, QuotaAttribution, QuotaInput, WeightedRequest
from ctxlens_tui.feeds.quota.periods import RESET_TOLERANCE_SECONDS
from ctxlens_tui.feeds.quota.weights import Evidence, QuotaScale


class SegmentQuota(Struct, gc=False):
    weight: float = 0.0
    percent: float = 0.0
    estimated_percent: float = 0.0  # the part of `percent` that no readings bracket


class QuotaConverter:
    """One quota's scale. With `resets_at`, use that counted against another period, or login, is left out."""

    def __init__(self, attribution: QuotaAttribution, scale: QuotaScale, resets_at: float | None) -> None:
        self.scale = scale
        self._external_uses, self._resets_at = attribution.external_uses[scale.unit], resets_at

    def sum_segments(self, inputs: Iterable[QuotaInput]) -> dict[int, SegmentQuota]:
        """Return the weight and the percentage of each segment of `inputs`, by its id."""
        segments: dict[int, SegmentQuota] = {}
        read_weight, get_interval = self.scale.read_weight, self.scale.get_interval
        for quota_input in inputs:
            for request in quota_input.requests:
                segment = segments.get(request.segment_id) or segments.setdefault(request.segment_id, SegmentQuota())
                weight, interval = request.compute_weight(read_weight), get_interval(request.at)
                segment.weight += weight
                if self.covers_period(interval.resets_at):
                    percent = weight * interval.factor
                    segment.percent += percent
                    if interval.evidence is Evidence.ESTIMATED:
                        segment.estimated_percent += percent
        return segments

    def list_external_uses(self, period: Period) -> list[ExternalUse]:
        uses = (use for use in self._external_uses if use.at in period)
        return [use for use in uses if self.covers_period(use.resets_at)]

    def convert_request(self, request: WeightedRequest) -> float:
        """Return the percentage that `request` used."""
        interval = self.scale.get_interval(request.at)
        weight = request.base_weight + self.scale.read_weight.typical * request.read_weight
        return weight * interval.factor if self.covers_period(interval.resets_at) else 0

    def covers_period(self, resets_at: float | None) -> bool:
        """Return whether use counts if it was in the period that ends at `resets_at`."""
        return self._resets_at is None or abs((resets_at or 0) - self._resets_at) < RESET_TOLERANCE_SECONDS


def load_quota_inputs(connection: sqlite3.Connection, keys: Iterable[str]) -> dict[str, QuotaInput]:
    """Return the input of each of the sessions `keys` whose usage is indexed."""
    select = "SELECT quota_input FROM session WHERE key = ? AND quota_input IS NOT NULL"
    return {key: decode_blob(blob, QuotaInput) for key in keys for (blob,) in connection.execute(select, (key,))}
