"""Track each login's quotas, using the most current reading in the feeds of its sessions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import islice

from msgspec import Struct

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.analysis.quotas import DAY_SECONDS, CurrentQuota, extract_quotas, is_same_period
from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.readers.source import get_login_profile
from ctxlens_tui.feeds.storage import feed_format, tail
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.storage.files import get_file_size, list_jsonl_files
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.transcript.records import TTL_SECONDS

RECENT_BYTES = 2**16
MAX_FEEDS_PER_LOGIN = 12
MAX_QUOTA_PERIOD_SECONDS = 31 * DAY_SECONDS
READ_ERRORS = (OSError, tail.FileReplacedError, feed_format.NewerFormatError)
NONEMPTY_QUOTAS_PATTERN = re.compile(rb'"rate_limits"\s*:\s*\{\s*"')


class Freshness(Enum):
    """Whether a quota reading was current when it was recorded."""

    FRESH = auto()  # it came with a new API response
    UNKNOWN = auto()
    INHERITED = auto()  # the session has made no request yet, as after `/clear`


class QuotaUpdate(Struct, frozen=True):
    """The quotas in one payload, excluding those that only repeat the previous payload."""

    at: float
    transcript_path: str
    quotas: tuple[Quota, ...]
    freshness: Freshness


class ClientState(Struct, frozen=True):
    """The part of a record that is constant while its session is idle."""

    process: str
    kind: str
    request_total: float | None  # increases with each request: API time, or cost in the plugin's records
    quotas: values.JsonDict


class QuotaFeed:
    """Reads quota updates incrementally from one feed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._position: tail.ReadPosition | None = None
        self._states: dict[tuple[str, str], ClientState] = {}  # by process and record kind

    def read_updates(self) -> list[QuotaUpdate]:
        """Return the updates since the last call, from about the last RECENT_BYTES of the feed."""
        try:
            readings = self._read_readings()
        except READ_ERRORS:
            self._position = None
            return []
        return [update for update in map(self._build_update, readings) if update.quotas]

    def _read_readings(self) -> list[FeedRecord]:
        near_end = tail.find_position_near_end(self._path, RECENT_BYTES)
        start = max(self._position or near_end, near_end)
        skips_records = start != self._position and tail.get_offset(start) > 0
        lines, self._position = tail.read_to_end(self._path, start)
        readings = list(_decode_readings(lines))
        if skips_records and readings and (state := _get_state(readings[0])).quotas:
            return [*_find_first_occurrence(self._path, state), *readings]
        return readings

    def _build_update(self, reading: FeedRecord) -> QuotaUpdate:
        state, at = _get_state(reading), reading.at or 0
        previous = self._states.get((state.process, state.kind))
        self._states[state.process, state.kind] = state
        freshness = _get_freshness(state, previous)
        if previous is None and freshness == Freshness.UNKNOWN and (requested_at := _get_request_time(reading)):
            at, freshness = requested_at, Freshness.FRESH
        quotas = extract_quotas(reading.payload, at, at)
        if previous and freshness != Freshness.FRESH:  # with `refreshInterval`, an idle session repeats its quotas
            quotas = tuple(quota for quota in quotas if state.quotas.get(quota.name) != previous.quotas.get(quota.name))
        return QuotaUpdate(at, values.parse_string(reading.payload.get("transcript_path")), quotas, freshness)


def _find_quota_transcript(path: str) -> str | None:
    """Return the `transcript_path` of the feed's last record with quotas, or None if no recent one has any."""
    try:
        lines, _ = tail.read_to_end(path, tail.find_position_near_end(path, RECENT_BYTES))
        last = next(_decode_readings(filter(NONEMPTY_QUOTAS_PATTERN.search, reversed(lines))), None)
    except READ_ERRORS:
        return None
    return values.parse_string(last.payload.get("transcript_path")) if last else None


def _decode_readings(lines: Iterable[bytes]) -> Iterator[FeedRecord]:
    return (record for record in map(feed_format.decode_record, lines) if record and record.at and record.has_reading)


def _get_state(reading: FeedRecord) -> ClientState:
    field_name = "total_cost_usd" if reading.kind == feed_format.ENGINE_KIND else "total_api_duration_ms"
    total = values.parse_number(values.parse_dict(reading.payload.get("cost")).get(field_name))
    quotas = values.parse_dict(reading.payload.get("rate_limits"))
    return ClientState(values.parse_string(reading.env.get("CLAUDE_PID")), reading.kind, total, quotas)


def _get_freshness(state: ClientState, previous: ClientState | None) -> Freshness:
    if state.request_total is None:
        return Freshness.UNKNOWN
    if previous is not None:
        return Freshness.FRESH if state.request_total > (previous.request_total or 0) else Freshness.UNKNOWN
    if state.request_total == 0:
        return Freshness.INHERITED
    # The plugin writes only at the end of a turn, whereas a status line also runs while the session is idle.
    return Freshness.FRESH if state.kind == feed_format.ENGINE_KIND else Freshness.UNKNOWN


def _get_request_time(reading: FeedRecord) -> float | None:
    """Return when the last request was sent, which is one TTL before the cache expires."""
    cache = values.parse_dict(reading.payload.get("prompt_cache"))
    expires_at = values.parse_epoch(cache.get("expires_at"))
    ttl_seconds = TTL_SECONDS.get(values.parse_string(cache.get("ttl")))
    return min(expires_at - ttl_seconds, reading.at or 0) if expires_at and ttl_seconds else None


def _find_first_occurrence(path: str, state: ClientState) -> list[FeedRecord]:
    """Return the reading that began a run of repeats of `state`, after its predecessor if it has one.

    The run reaches the last RECENT_BYTES of the feed and can be megabytes long, so its start is found by bisection.
    """
    inside, outside = RECENT_BYTES, get_file_size(path)  # in bytes from the end: within the run, and before it
    while outside - inside > RECENT_BYTES:
        middle = (inside + outside) // 2
        probe = next(_read_readings_at(path, middle), None)
        if probe and _get_state(probe) == state:
            inside = middle
        else:
            outside = middle
    predecessor: list[FeedRecord] = []
    for reading in _read_readings_at(path, outside):
        if _get_state(reading) == state:
            return [*predecessor, reading]
        predecessor = [reading]
    return []


def _read_readings_at(path: str, distance_from_end: int) -> Iterator[FeedRecord]:
    lines, _ = tail.read_lines(path, tail.find_position_near_end(path, distance_from_end))
    return _decode_readings(lines)


class QuotaTracker:
    """Merges the quota updates of many feeds, by login."""

    def __init__(self, app_paths: AppPaths) -> None:
        self._app_paths = app_paths
        self._feeds: dict[str, QuotaFeed] = {}
        self._readings_by_login: dict[str, dict[str, CurrentQuota]] = defaultdict(lambda: defaultdict(CurrentQuota))
        self._loaded_logins: set[str] = set()

    def read_feeds(self, *feed_paths: str) -> None:
        """Apply the updates appended to `feed_paths` since they were last read, in chronological order."""
        feeds = [self._feeds.setdefault(path, QuotaFeed(path)) for path in feed_paths]
        updates = [update for feed in feeds for update in feed.read_updates()]
        for update in sorted(updates, key=lambda update: update.at):
            self._apply_update(update)

    def get_quotas(self, now: float, transcript_path: str = "") -> tuple[Quota, ...]:
        """Return the quotas at `now` of the login that `transcript_path` belongs to, sorted by name."""
        login = get_login_profile(self._app_paths, transcript_path)
        if login not in self._loaded_logins:
            self._loaded_logins.add(login)
            self.read_feeds(*islice(self._find_feeds(login, now), MAX_FEEDS_PER_LOGIN))
        readings_by_name = self._readings_by_login[login]
        return tuple(filter(None, (readings_by_name[name].get_latest(now) for name in sorted(readings_by_name))))

    def _find_feeds(self, login: str, now: float) -> Iterator[str]:
        """Yield the paths of the feeds that have quotas of `login`, newest first."""
        for file in reversed(list_jsonl_files(self._app_paths.feeds_directory)):
            if file.signature.modified_at < now - MAX_QUOTA_PERIOD_SECONDS:
                return
            transcript_path = _find_quota_transcript(file.path)
            if transcript_path is not None and get_login_profile(self._app_paths, transcript_path) == login:
                yield file.path

    def _apply_update(self, update: QuotaUpdate) -> None:
        readings_by_name = self._readings_by_login[get_login_profile(self._app_paths, update.transcript_path)]
        if update.freshness == Freshness.FRESH and _is_account_switch(update, readings_by_name):
            for name in readings_by_name.keys() - {quota.name for quota in update.quotas}:
                del readings_by_name[name]  # the new account's plan does not have this quota
        for quota in update.quotas:
            readings = readings_by_name[quota.name]
            if update.freshness != Freshness.INHERITED or readings.get_latest(update.at) is None:
                readings.add_reading(quota, is_fresh=update.freshness == Freshness.FRESH)


def _is_account_switch(update: QuotaUpdate, readings_by_name: dict[str, CurrentQuota]) -> bool:
    """Return whether `update` has another reset time for a quota whose period is still running, as after `/login`."""
    for quota in update.quotas:
        previous = readings_by_name[quota.name].get_latest(update.at)
        if previous and (previous.read_at or 0) <= update.at and not is_same_period(previous, quota):
            return True
    return False
