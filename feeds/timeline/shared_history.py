"""Finds what each session shares with others: requests copied by a fork, and a cost counter that continues."""

from msgspec import Struct

from ctxlens_tui.feeds.storage.paths import get_archived_session_id

# Maps a counter id, or an amount in dollars, to the matching readings and the keys of their sessions.
type ReadingIndex = dict[str | float, list[tuple[str, CounterReading]]]


class CounterReading(Struct, array_like=True, frozen=True, gc=False):
    """The value of one of Claude Code's cumulative cost counters at the start or the end of a session."""

    counter_id: str  # names the counter's process or start time; "" if both are unknown
    usd: float
    at: float


class Lineage(Struct, array_like=True):
    """The requests and counter readings that one session could have in common with others."""

    request_keys: list[str] = []  # excludes the requests that the transcript marks as copies
    request_times: list[float] = []
    owns_first_request: bool = False  # its first request is known not to be a copy
    first_readings: list[CounterReading] = []
    last_readings: list[CounterReading] = []
    observed_since: float | None = None  # its status line saw a new response then, so no later request is a copy


class SharedHistory(Struct, array_like=True, frozen=True):
    """The part of one session's history that comes from other sessions."""

    copied_keys: frozenset[str] = frozenset()  # the keys of the requests that are billed to another session
    earlier_totals: tuple[
        float, ...
    ] = ()  # final totals of earlier sessions, from which its counter may have continued


NO_SHARED_HISTORY = SharedHistory()


def resolve_shared_histories(lineages: dict[str, Lineage]) -> dict[str, SharedHistory]:
    """Return the shared history of each session key in `lineages`. Every request is billed to exactly one session."""
    ordered = dict(sorted(lineages.items(), key=lambda item: _get_ownership_order(*item)))
    owners, last_readings = _find_owners(ordered), _build_reading_index(lineages)
    histories = {}
    for session_key, lineage in ordered.items():
        copied_keys = {key for key in lineage.request_keys if owners[key] != session_key}
        copied_keys |= _find_counted_keys(lineage, lineages.get(get_archived_session_id(session_key)))
        earlier_totals = _find_earlier_totals(session_key, lineage, last_readings)
        histories[session_key] = SharedHistory(frozenset(copied_keys), earlier_totals)
    return histories


def _find_owners(ordered: dict[str, Lineage]) -> dict[str, str]:
    """Return each request's session: the first in `ordered` whose status line saw it, or else the first that has it."""
    owners: dict[str, str] = {}
    for session_key, lineage in reversed(ordered.items()):
        owners |= dict.fromkeys(lineage.request_keys, session_key)
    for session_key, lineage in reversed(ordered.items()):
        if (since := lineage.observed_since) is not None:
            requests = zip(lineage.request_keys, lineage.request_times, strict=True)
            owners |= {key: session_key for key, at in requests if at >= since}
    return owners


def _get_ownership_order(session_key: str, lineage: Lineage) -> tuple[object, ...]:
    """Return a sort key that puts a parent session before its forks, and archived digests last.

    Without `owns_first_request`, the parent is the session that began first, or else that ended or continued first.
    """
    return (
        bool(get_archived_session_id(session_key)),
        not lineage.owns_first_request,
        lineage.request_times,
        session_key,
    )


def _find_counted_keys(archived: Lineage, current: Lineage | None) -> set[str]:
    """Return the keys of the requests in `archived` that Claude Code's total for `current` already includes."""
    if current is None or not current.last_readings:
        return set()
    counted_until = max(reading.at for reading in current.last_readings)
    return {key for key, at in zip(archived.request_keys, archived.request_times, strict=True) if at <= counted_until}


def _build_reading_index(lineages: dict[str, Lineage]) -> ReadingIndex:
    """Index the last readings by counter id and by amount, because a fork's process starts at its parent's total."""
    index: ReadingIndex = {}
    for session_key, lineage in lineages.items():
        if get_archived_session_id(session_key):
            continue
        for reading in lineage.last_readings:
            for key in (reading.counter_id, reading.usd):
                if key:
                    index.setdefault(key, []).append((session_key, reading))
    return index


def _find_earlier_totals(session_key: str, lineage: Lineage, last_readings: ReadingIndex) -> tuple[float, ...]:
    """Return the other sessions' final totals from which a counter of `lineage` may have continued, ascending."""
    totals = {
        last.usd
        for first in lineage.first_readings
        for other_key, last in (*last_readings.get(first.counter_id, ()), *last_readings.get(first.usd, ()))
        if other_key != session_key and last.at <= first.at and last.usd <= first.usd
    }
    return tuple(sorted(totals))
