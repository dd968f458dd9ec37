"""Extracts from a login's attribution what a session needs to display its costs in percent."""

from itertools import accumulate

from ctxlens_tui.feeds.index.queries import UsageQueries
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.attribution import QuotaInput
from ctxlens_tui.feeds.quota.weights import Evidence
from ctxlens_tui.feeds.storage.paths import sanitize_file_stem
from ctxlens_tui.feeds.timeline.quota_prices import SessionQuotaUse


def load_quota_use(queries: UsageQueries, session_id: str) -> SessionQuotaUse | None:
    """Return the quota use of the session `session_id`. `queries` must be of its login.

    Return None if no quota has enough readings, or if none of the session's requests were on the subscription.
    """
    if (unindexed_use := _build_empty_use(queries)) is None:
        return None
    keys = (session_id, sanitize_file_stem(session_id))  # an archived session's key is not a file stem
    quota_input = next(filter(None, map(queries.quota_inputs.get, keys)), None)
    return unindexed_use if quota_input is None else _add_requests(unindexed_use, quota_input)


def load_quota_uses(queries: UsageQueries) -> dict[str, SessionQuotaUse]:
    """Return the quota use of each of the login's sessions that has one, by key."""
    if (empty_use := _build_empty_use(queries)) is None:
        return {}
    return {key: use for key, item in queries.quota_inputs.items() if (use := _add_requests(empty_use, item))}


def _build_empty_use(queries: UsageQueries) -> SessionQuotaUse | None:
    scales = queries.attribution.scales if queries.attribution else {}
    available = [scales[unit] for unit in (Unit.FIVE_HOURS, Unit.WEEK) if unit in scales]
    return SessionQuotaUse(available[0], available[-1]) if available else None


def _add_requests(use: SessionQuotaUse, quota_input: QuotaInput) -> SessionQuotaUse | None:
    """Return `use` with the running total of the requests of `quota_input`, or None if it has none."""
    requests, scale = sorted(quota_input.requests, key=lambda request: request.at), use.total_scale
    percents, estimated_percent = [], 0.0
    for request in requests:
        interval = scale.get_interval(request.at)
        percents.append(request.compute_weight(scale.read_weight) * interval.factor)
        if interval.evidence is Evidence.ESTIMATED:
            estimated_percent += percents[-1]
    times = tuple(request.at for request in requests)
    return (
        SessionQuotaUse(use.scale, scale, times, tuple(accumulate(percents)), estimated_percent) if requests else None
    )
