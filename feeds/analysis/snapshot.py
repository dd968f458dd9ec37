"""Define the immutable snapshot of a session at one cursor, which holds all data that the pane and the reports show."""

from enum import StrEnum

from msgspec import Struct

from ctxlens_tui.feeds.analysis.outline import Outline, OutlineQuery, OutlineRow
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.readers.source import ClientState, SessionStatus
from ctxlens_tui.feeds.simulation.overhead import ActionCosts
from ctxlens_tui.feeds.timeline.requests import CacheMiss, Request, TimelineCompaction
from ctxlens_tui.feeds.transcript.labels import MESSAGE_KINDS, Kind
from ctxlens_tui.feeds.transcript.records import NO_INDEX

type TokensByKind = tuple[int, ...]  # in the order of KINDS


class CountSource(StrEnum):
    """The source of the token counts by category."""

    ESTIMATE = "estimate"
    CONTEXT = "context"
    EXACT = "exact"
    FEED = "feed"


class Limit(Struct, frozen=True):
    """The effective window, and the size (`tokens`) at which the client compacts it."""

    window: int
    model_window: int
    tokens: int
    source: str
    compacts: bool
    estimated: bool
    assumed: bool

    @property
    def is_approximate(self) -> bool:
        return self.estimated or self.assumed


class Growth(Struct, frozen=True):
    last: int | None = None
    average: float | None = None
    turn_count: int = 0  # the number of turns in `average`
    by_request: tuple[int, ...] = ()  # the latest turn's cumulative growth at each of its requests


class Headroom(Struct, frozen=True):
    tokens: int | None = None
    turns: int | None = None
    turns_low: int | None = None
    turns_high: int | None = None
    may_compact_next: bool = False  # the last turn's growth exceeds `tokens`
    percent: int | None = None  # Claude Code's "% until auto-compact"; None if it does not auto-compact


class Category(Struct, frozen=True):
    name: str
    tokens: int
    estimated: bool
    label: str


class WindowItem(Struct, frozen=True, gc=False):
    category: str
    group: str
    label: str  # may contain a command's arguments
    safe_label: str  # never contains arguments
    tokens: int
    turn: int | None = None
    carried_cost: float | None = None  # the cost of its cache reads so far
    tool_use_id: str = ""
    index: int = NO_INDEX  # into `ParsedSession.items`


class FindingKind(StrEnum):
    LARGE_MEMORY = "large memory"
    LARGE_RESULT = "large result"
    REPEATED_FILE = "repeated file"
    UNUSED_SERVER = "idle server"


class Finding(Struct, frozen=True):
    """Tokens in the window that the user could avoid."""

    kind: FindingKind
    subject: str
    tokens: int
    copy_count: int = 1


class NoteKind(StrEnum):
    FAULT = "fault"  # a file could not be read, saved or watched
    COPIED_REQUESTS = "copies"
    UNPRICED = "unpriced"
    AGENT_COST_MISSING = "agents' cost"
    OVERFLOW = "overflow"
    ARCHIVED_DIGEST = "kept digest"
    TRANSCRIPT_DELETED = "transcript gone"
    NO_TRANSCRIPT = "no transcript"
    WINDOW_ASSUMED = "window assumed"
    WINDOW_UNKNOWN = "window unknown"
    CORRUPT_LINES = "corrupt lines"
    OTHER_SESSIONS = "other sessions"


class Note(Struct, frozen=True):
    """A reason why the snapshot's figures may be incomplete or approximate."""

    kind: NoteKind
    subject: str = ""
    count: int = 0


class KindShare(Struct, frozen=True):
    kind: Kind
    tokens: int


class Turn(Struct, frozen=True, gc=False):
    number: int
    used: int
    growth: int  # since the previous turn, or since this turn's last request that started a window
    requests: int  # includes the responses to its subagents' results, even those after a later prompt
    at: float | None
    has_miss: bool
    has_compaction: bool
    request_index: int  # of its last request
    cost: float | None  # including the subagents that it launched
    is_copy: bool  # copied by a fork; its cost counts in the original session
    started_at: float | None
    is_cost_estimated: bool = False  # `cost` is in percent of a quota, and no readings bracket much of it
    # The remaining fields are set only with `SnapshotOptions.with_turn_details`.
    prompt: str = ""  # the first line, if the transcript still has it
    sender: str = ""  # empty for the user
    added_kinds: tuple[KindShare, ...] = ()


class CompactionEffect(Struct, frozen=True):
    """The tokens of the messages that a compaction dropped and retained."""

    dropped: int
    retained: int


class CauseTotal(Struct, frozen=True):
    """The total of the cache misses with the same causes."""

    causes: tuple[str, ...]
    misses: int
    tokens: int
    cost: float | None


class TtlChange(Struct, frozen=True):
    request_index: int
    old: str
    new: str


class CacheState(Struct, frozen=True):
    hit_ratio: float | None = None
    recent_hit_ratio: float | None = None
    estimated: bool = False
    requests: int = 0
    ttl: str = ""
    expires_at: float | None = None
    is_cold: bool = False  # Claude Code reported a cold cache, or the model has changed
    next_model: str = ""  # a model selected since the last request, which invalidates the cache
    cold_tokens: int | None = None
    cold_cost: float | None = None
    misses: tuple[CacheMiss, ...] = ()
    missed_tokens: int = 0
    missed_cost: float | None = None
    by_cause: tuple[CauseTotal, ...] = ()
    ttl_changes: tuple[TtlChange, ...] = ()

    def get_seconds_left(self, now: float) -> float | None:
        """Return the seconds from `now` until the cache expires: 0 if it is cold, and None if the expiry is unknown."""
        if self.is_cold:
            return 0
        return None if self.expires_at is None else max(0, self.expires_at - now)


class Subagent(Struct, frozen=True):
    id: str
    kind: str
    task: str
    status: str | None
    model: str
    tokens: int | None
    window: int | None
    trend: tuple[int, ...]  # the context size after each request
    cost: float | None
    is_recorded: bool  # a transcript has its requests
    is_cost_missing: bool = False  # `usd` is unknown, or covers only some of its requests


class EarlyReset(Struct, frozen=True):
    """The first reading after a quota's usage fell within a period."""

    at: float
    used_percentage: float


class Quota(Struct, frozen=True):
    """One reading of a subscription's rate limit or spend limit."""

    name: str
    used_percentage: float
    resets_at: float | None
    read_at: float | None
    runs_out_at: float | None = None  # set only if the forecast precedes `resets_at`
    early_reset: EarlyReset | None = None  # if set, the forecast's pace is measured from it
    # The remaining fields are set only for a spend limit.
    period: str | None = None
    used_usd: float | None = None
    limit_usd: float | None = None

    @property
    def is_subscription(self) -> bool:
        """Whether this is one of a subscription's two limits."""
        return self.name in ("five_hour", "seven_day")


class QuotaTotal(Struct, frozen=True):
    """A whole session's use of a quota: the week, unless only five hours has enough readings."""

    percent: float
    unit: Unit


class WindowHistory(Struct, frozen=True):
    """The conversation's requests, excluding rewound ones, and the tokens by kind at each."""

    requests: tuple[Request, ...] = ()
    tokens_by_kind: tuple[TokensByKind, ...] = ()


class SnapshotOptions(Struct, frozen=True, kw_only=True):
    """Selects the optional parts of a snapshot, so that they are computed only when they are displayed."""

    with_items: bool = False  # every item, and the findings
    with_history: bool = False  # the chart's data, and the largest items
    outline_query: OutlineQuery | None = None
    with_turn_details: bool = False  # requires `with_history`


DEFAULT_SNAPSHOT_OPTIONS = SnapshotOptions()
REPORT_SNAPSHOT_OPTIONS = SnapshotOptions(with_items=True)


class SessionDetails(Struct, frozen=True, kw_only=True):
    """The remaining fields of a payload, and the paths of the session's files."""

    session_name: str = ""
    wall_seconds: float | None = None
    api_seconds: float | None = None
    lines_added: int | None = None
    lines_removed: int | None = None
    effort: str = ""
    thinking: bool | None = None
    fast_mode: bool | None = None
    output_style: str = ""
    agent: str = ""
    worktree: str = ""
    branch: str = ""
    pull_request: int | None = None
    review_state: str = ""
    pull_request_url: str = ""
    transcript_path: str = ""
    feed_path: str = ""


class Snapshot(Struct, frozen=True, kw_only=True):
    session_id: str = ""
    parent_id: str = ""  # for a subagent, the id of its session
    name: str = ""
    project: str = ""
    model: str = ""
    version: str = ""
    status: SessionStatus = SessionStatus.ENDED
    client_state: ClientState | None = None  # of the main conversation only
    has_subscription: bool = False  # it is this machine's session, and its login reports a five-hour or weekly quota
    unit: Unit = Unit.USD  # of every cost in the snapshot but `quota_total`
    cost_per_usd: float = 1  # converts a threshold in dollars to `unit`
    cost: float | None = None
    quota_total: QuotaTotal | None = None  # a subscriber's main conversation displays this instead of `cost`
    cost_estimated: bool = False
    elapsed_seconds: float | None = None
    notes: tuple[Note, ...] = ()
    load_progress: float | None = None  # the fraction that has been read; None once loading is complete

    cursor_index: int | None = None  # the selected request; None for the present
    at: float | None = None  # the time of the selected request
    requests: tuple[Request, ...] = ()  # up to and including the selected request
    total_request_count: int = 0

    wait_reason: str = ""
    used: int | None = None
    percent: int | None = None
    limit: Limit | None = None
    overflows: bool = False
    urgency: int = 0
    growth: Growth = Growth()
    headroom: Headroom = Headroom()
    turns: tuple[Turn, ...] = ()
    later_turns: tuple[Turn, ...] = ()  # after the selected turn
    compactions: tuple[TimelineCompaction, ...] = ()
    compaction_effect: CompactionEffect | None = None  # None unless the selected turn has a compaction

    categories: tuple[Category, ...] = ()
    count_source: CountSource | None = None
    largest_new_item: OutlineRow | None = None  # among the items that the last turn added
    items: tuple[WindowItem, ...] | None = None  # None without `SnapshotOptions.with_items`
    findings: tuple[Finding, ...] = ()
    kinds: tuple[KindShare, ...] = ()  # in stacking order
    history: WindowHistory | None = None
    largest_items: tuple[OutlineRow, ...] = ()
    outline: Outline | None = None
    has_turn_details: bool = False

    cache: CacheState = CacheState()
    action_costs: ActionCosts | None = None
    subagents: tuple[Subagent, ...] = ()
    quotas: tuple[Quota, ...] = ()
    details: SessionDetails = SessionDetails()

    @property
    def buffer_tokens(self) -> int:
        """The unused tokens between the limit and the end of the window."""
        return max(0, self.limit.window - max(self.limit.tokens, self.used or 0)) if self.limit else 0

    @property
    def is_final(self) -> bool:
        """Whether the session has ended and this snapshot shows its fully loaded final state."""
        return self.status == SessionStatus.ENDED and self.cursor_index is None and self.load_progress is None

    @property
    def message_kinds(self) -> list[KindShare]:
        """The entries of `kinds` that are messages, largest first."""
        return sorted((share for share in self.kinds if share.kind in MESSAGE_KINDS), key=lambda share: -share.tokens)

    @property
    def turn_number(self) -> int | None:
        return self.turns[-1].number if self.turns else None
