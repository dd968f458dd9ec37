"""Decide when to raise alerts. Each fires once, and never for a condition that held when the session was opened."""

from collections.abc import Hashable, Iterator
from enum import StrEnum

from msgspec import Struct

from ctxlens_tui.feeds.analysis.snapshot import CacheState, Snapshot
from ctxlens_tui.feeds.payload.turns import AVERAGED_TURNS
from ctxlens_tui.feeds.readers.source import SessionStatus
from ctxlens_tui.feeds.storage.config import AlertSettings
from ctxlens_tui.feeds.timeline.requests import CacheMiss

MAX_MISS_AGE_SECONDS = 600  # an older miss is history that was read late


class AlertKind(StrEnum):
    COMPACTION = "compaction"
    CACHE_EXPIRY = "cold"
    MISS = "miss"
    QUOTA = "limit"
    WAITING = "waiting"


class Alert(Struct, frozen=True):
    kind: AlertKind
    occurrence_id: Hashable  # distinguishes alerts of the same kind
    subject: CacheMiss | None = None

    @property
    def key(self) -> str:
        return f"{self.kind} {self.occurrence_id}"


class AlertMonitor:
    """Tracks the alert conditions of one session."""

    def __init__(self, settings: AlertSettings) -> None:
        self._settings = settings
        self._has_polled = False
        self._fired_keys: set[str] = set()
        self.active_keys: set[str] = set()  # keys of the alerts whose condition is still true

    def poll_alerts(self, snapshot: Snapshot, now: float) -> list[Alert]:
        """Return the alerts that `snapshot` newly triggers, and mark them as fired."""
        if not self._settings.enabled or snapshot.cursor_index is not None or snapshot.load_progress is not None:
            return []
        is_first_poll = not self._has_polled
        self._has_polled = True
        active_alerts = {alert.key: alert for alert in iter_active_alerts(snapshot, self._settings, now)}
        new_alerts = [alert for key, alert in active_alerts.items() if key not in self._fired_keys]
        self.active_keys = set(active_alerts)
        self._fired_keys |= self.active_keys
        return [] if is_first_poll or snapshot.status == SessionStatus.ENDED else new_alerts


def iter_active_alerts(snapshot: Snapshot, settings: AlertSettings, now: float) -> Iterator[Alert]:
    """Yield the alerts whose condition `snapshot` meets, whether or not they have fired."""
    if snapshot.limit and _is_near_limit(snapshot, snapshot.limit.tokens, settings):
        yield Alert(AlertKind.COMPACTION, len(snapshot.compactions))
    expires_soon = 0 < (snapshot.cache.get_seconds_left(now) or 0) <= settings.cold_seconds
    if expires_soon and has_large_cache(snapshot.cache, settings):
        yield Alert(AlertKind.CACHE_EXPIRY, len(snapshot.requests))
    for miss in snapshot.cache.misses:
        if _is_recent_expensive_miss(miss, settings, now):
            yield Alert(AlertKind.MISS, miss.request_index, miss)


def has_large_cache(cache: CacheState, settings: AlertSettings) -> bool:
    return (cache.cold_tokens or -1) >= settings.cold_tokens


def _is_near_limit(snapshot: Snapshot, limit: int, settings: AlertSettings) -> bool:
    if not snapshot.used or snapshot.overflows:
        return False
    forecasts = (snapshot.headroom.turns, _estimate_turns_from_earlier_growth(snapshot, limit))
    has_few_turns = any(turns is not None and turns <= settings.compaction_turns for turns in forecasts)
    return has_few_turns or 100 * snapshot.used >= settings.compaction_percent * limit


def _is_recent_expensive_miss(miss: CacheMiss, settings: AlertSettings, now: float) -> bool:
    is_expensive = miss.list_usd is not None and miss.list_usd >= settings.miss_usd
    return is_expensive and now - (miss.at or 0) < MAX_MISS_AGE_SECONDS


def _estimate_turns_from_earlier_growth(snapshot: Snapshot, limit: int) -> int | None:
    """Return the turns left at the growth rate from before the last compaction, which restarts the average.

    A small window can fill again before the new average has a complete turn. Return None once it has one, and below
    half of `limit`, where one very large earlier turn would raise the alert directly after the compaction.
    """
    used = snapshot.used or 0
    if not snapshot.compactions or snapshot.growth.turn_count > 1 or 2 * used < limit:
        return None
    increases = [turn.growth for turn in snapshot.turns[:-1] if turn.growth and turn.growth > 0][-AVERAGED_TURNS:]
    return max(0, limit - used) * len(increases) // sum(increases) if increases else None
