"""One open session or subagent: its files, its timeline, and what it needs from other sessions."""

import os
import time
from copy import copy
from math import inf
from typing import Self

from msgspec import Struct

from ctxlens_tui.feeds.analysis.contents import KindTotals
from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.limit import LimitFinder
from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.analysis.subagents import UNFINISHED_STATUSES, get_final_status
from ctxlens_tui.feeds.analysis.turns import PromptIndex
from ctxlens_tui.feeds.payload.window import CompactionConfig, extract_compaction_settings
from ctxlens_tui.feeds.pricing import PriceSource
from ctxlens_tui.feeds.quota.weights import QuotaScale
from ctxlens_tui.feeds.readers.environment import get_settings_at
from ctxlens_tui.feeds.readers.feed_log import FeedLog
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.readers.source import ClientState, SessionStatus, get_running_status, get_session_status
from ctxlens_tui.feeds.simulation.overhead import CompactionSample, CompactionSampler
from ctxlens_tui.feeds.simulation.simulator import IDLE_SETTING
from ctxlens_tui.feeds.storage.claude_settings import ClaudeSettings
from ctxlens_tui.feeds.storage.feed_format import WINDOW_VARIABLES
from ctxlens_tui.feeds.storage.paths import AppPaths, sanitize_local_path
from ctxlens_tui.feeds.storage.profiles import get_subagent_directory
from ctxlens_tui.feeds.timeline.quota_prices import SessionQuotaUse
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.shared_history import NO_SHARED_HISTORY, SharedHistory
from ctxlens_tui.feeds.timeline.timeline import Timeline, build_agent_session
from ctxlens_tui.feeds.timeline.totals import AgentCosts
from ctxlens_tui.feeds.transcript.excerpts import TextLoader
from ctxlens_tui.feeds.transcript.records import CALL, Agent, Item, ParsedSession


class SessionContext(Struct, frozen=True, kw_only=True):
    """All that a session needs from other sessions."""

    shared_history: SharedHistory = NO_SHARED_HISTORY
    compaction_samples: tuple[CompactionSample, ...] = ()
    quotas: tuple[Quota, ...] = ()  # the newest of its login
    is_superseded: bool = False  # its process has gone on to another session
    client_state: ClientState | None = None  # None unless a running client has recorded one
    quota_use: SessionQuotaUse | None = None  # None prices the session in dollars

    @property
    def scale(self) -> QuotaScale | None:
        return self.quota_use.scale if self.quota_use else None


EMPTY_CONTEXT = SessionContext()


class SessionIdentity(Struct, frozen=True):
    session_id: str
    name: str
    parent_id: str = ""


class Session:
    """The main conversation. Derived state follows `files.revision`, whoever reads the files."""

    def __init__(self, files: OpenSessionFiles, prices: PriceSource, context: SessionContext = EMPTY_CONTEXT) -> None:
        self.files = files
        self.app_paths = files.app_paths
        self.source = files.source
        self.prices = prices
        self.context = context
        self.text_loader = TextLoader(
            lambda: files.transcript.path
        )  # not through self: a cycle would keep it all in memory
        self._settings: ClaudeSettings | None = None
        self._agent_costs: AgentCosts | None = None
        self._revision: int | None = None  # of the files, when the timeline was last updated
        self._reset_timeline()

    @property
    def log(self) -> FeedLog:
        return self.files.log

    @property
    def parsed(self) -> ParsedSession:
        return self.files.parsed

    @property
    def transcript_path(self) -> str:
        return self.files.transcript.path

    @property
    def timeline(self) -> Timeline:
        if self._timeline.log is not self.log or self._timeline.parsed is not self.parsed:
            self._reset_timeline()
        if self._revision != self.files.revision:
            self._timeline.update_requests()
            self._revision, self._agent_costs = self.files.revision, None
        return self._timeline

    @property
    def agent_costs(self) -> AgentCosts:
        timeline = self.timeline
        self._agent_costs = self._agent_costs or AgentCosts(timeline)
        return self._agent_costs

    def replace_context(self, context: SessionContext) -> Self:
        """Return a session with `context` on the same files. Only a new shared history or scale resets the timeline."""
        session = copy(self)
        session.context = context
        if (context.shared_history, context.scale) != (self.context.shared_history, self.context.scale):
            session._reset_timeline()
        return session

    def read_updates(self, timeout_seconds: float = inf) -> bool:
        """Read what is new, for at most about `timeout_seconds`. Return whether anything changed."""
        return self.files.read_new_data(time.monotonic() + timeout_seconds)

    def get_read_error(self) -> str:
        """Return the error that leaves nothing to show, or "" if there is data or no error."""
        if self.timeline.requests or self.log.latest:
            return ""
        is_corrupt = self.log.corrupt_lines or self.parsed.corrupt_lines
        return next(
            iter(self.files.error_messages), "cannot be read: its lines are not JSON records" if is_corrupt else ""
        )

    def get_last_activity(self) -> float | None:
        times = (self.log.active_at, *(request.at for request in self.timeline.requests[-1:]))
        return max(filter(None, times), default=None)

    def get_status(self, now: float) -> SessionStatus:
        if self.context.client_state:
            return get_running_status(now, self.get_last_activity())
        if self.context.is_superseded or self.source.archive_path:
            return SessionStatus.ENDED
        process = "" if self.source.is_external else self.log.process
        return get_session_status(now, self.get_last_activity(), self.log.written_at, process)

    def get_identity(self) -> SessionIdentity:
        recorded_id = "" if self.source.archive_path else self.log.session_id or self.parsed.session_id
        name = self.text_loader.load_session_name(self.parsed.title_row, self.find_first_prompt())
        return SessionIdentity(recorded_id or self.source.session_id, name)

    def create_limit_finder(self, cursor: TimelineCursor, parent: LimitFinder | None = None) -> LimitFinder:
        at = (cursor.requests[-1].at if cursor.requests else None) or 0
        return LimitFinder(cursor, lambda model: self.get_recorded_config(model, at), parent)

    def get_recorded_config(self, model: str, at: float) -> CompactionConfig:
        """Return the settings that the digest recorded for time `at`. They stand in for a missing feed."""
        settings = get_settings_at(self.parsed, at)
        return CompactionConfig(
            settings.get_env_variables(WINDOW_VARIABLES), extract_compaction_settings(settings, model)
        )

    def allows_idle_compaction(self) -> bool:
        """Return whether today's settings, which affect only the future, let the client compact when idle."""
        if self._settings is None and self.files.profile and not self.source.is_external:
            self._settings = ClaudeSettings(
                AppPaths(self.app_paths.data_directory, self.files.profile), sanitize_local_path(self.parsed.project)
            )
        return self._settings is None or self._settings.get(IDLE_SETTING) is not False

    def list_compaction_samples(self, cursor: TimelineCursor | None = None) -> list[CompactionSample]:
        """Return this conversation's own compactions, up to `cursor` or in all."""
        requests = cursor.requests if cursor else self.timeline.requests
        return self._samples.list_samples(requests)

    def find_first_prompt(self) -> Item | None:
        """Return the first prompt that was answered."""
        record_indexes = (request.record_index for request in self.timeline.requests if request.turn.request_count == 1)
        return next(filter(None, map(self.prompts.find_opening_prompt, record_indexes)), None)

    def read_turn_prompt(self, request: Request) -> str:
        """Return the first line of the prompt that began the turn of `request`."""
        first = self.timeline.requests[request.turn.start_index]
        prompt = self.prompts.find_opening_prompt(first.record_index)
        return self.text_loader.load_prompt_preview(prompt) if prompt else ""

    def read_agent_task(self, agent: Agent) -> str:
        return self.text_loader.load_agent_task(agent, self.files.transcript.subagents.tasks)

    def _reset_timeline(self) -> None:
        self._timeline = Timeline(self.log, self.parsed, self.prices, self.context.shared_history, self.context.scale)
        self.kind_totals = KindTotals(self.parsed)
        self.prompts = PromptIndex(self.parsed)
        self._samples = CompactionSampler(self._timeline)
        self._revision = None


class SubagentSession(Session):
    """A subagent as a session of its own, on its parent's files."""

    def __init__(self, parent: Session, agent_id: str) -> None:
        self.parent, self.agent_id = parent, agent_id
        self._empty_log, self._parsed = FeedLog(), ParsedSession()
        self._parsed_revision: int | None = None
        super().__init__(parent.files, parent.prices, parent.context)
        self.text_loader = TextLoader(lambda: self.transcript_path)

    @property
    def agent(self) -> Agent:
        return self.parent.parsed.agents.get(self.agent_id) or Agent(self.agent_id)

    @property
    def log(self) -> FeedLog:
        return self._empty_log

    @property
    def parsed(self) -> ParsedSession:
        if self._parsed_revision != self.files.revision:
            self._parsed_revision = self.files.revision
            self._follow_agent()
        return self._parsed

    @property
    def transcript_path(self) -> str:
        directory = get_subagent_directory(self.parent.transcript_path)
        return os.path.join(directory, self.agent.file) if self.agent.file else ""

    def get_status(self, now: float) -> SessionStatus:
        task = self.parent.log.tasks.get(self.agent_id)
        has_final_status = task is not None and task.ticks[-1].status not in UNFINISHED_STATUSES
        if has_final_status or get_final_status(self.agent, self.parent.parsed):
            return SessionStatus.ENDED
        return SessionStatus.ENDED if self.parent.get_status(now) == SessionStatus.ENDED else super().get_status(now)

    def get_identity(self) -> SessionIdentity:
        task = self.parent.read_agent_task(self.agent) or super().get_identity().name
        return SessionIdentity(self.agent_id, ": ".join(filter(None, (self.agent.kind, task))), self.source.session_id)

    def create_limit_finder(self, cursor: TimelineCursor, parent: LimitFinder | None = None) -> LimitFinder:
        return super().create_limit_finder(
            cursor, self.parent.create_limit_finder(TimelineCursor(self.parent.timeline, None))
        )

    def get_recorded_config(self, model: str, at: float) -> CompactionConfig:
        configs = self.parent.log.window_configs
        return configs[-1].compaction if configs else self.parent.get_recorded_config(model, at)

    def allows_idle_compaction(self) -> bool:
        return False

    def _follow_agent(self) -> None:
        agent, parent_parsed = self.agent, self.parent.parsed
        if agent.requests is not self._parsed.requests:
            self._parsed = build_agent_session(agent, parent_parsed.project)
        calls = {item.tool_use_id for item in agent.items if item.type is CALL} - {agent.call}
        self._parsed.agents = {name: other for name, other in parent_parsed.agents.items() if other.call in calls}
        self._parsed.version = parent_parsed.version


def select_conversation(session: Session) -> Session:
    """Return the subagent that the session's source names, or else `session` itself."""
    return SubagentSession(session, session.source.agent) if session.source.agent else session
