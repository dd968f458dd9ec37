"""The only thread that reads the open session's files. It runs jobs for the screens and posts snapshots."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace
from textual.message import Message

from ctxlens_tui.app.tui.watcher import FeedWatcher
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.cursor import CursorStop, find_turn_end, move_cursor
from ctxlens_tui.feeds.analysis.snapshot import Quota, Snapshot, SnapshotOptions
from ctxlens_tui.feeds.discovery.catalog import PaneLocation, SessionFollower
from ctxlens_tui.feeds.discovery.origin import PayloadOrigin, is_superseded, read_origin
from ctxlens_tui.feeds.discovery.quotas import QuotaTracker
from ctxlens_tui.feeds.pricing import PriceList
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.readers.source import ClientState, SessionSource, SessionStatus, get_login_profile
from ctxlens_tui.feeds.session.session import Session, SessionContext, SubagentSession, select_conversation
from ctxlens_tui.feeds.session.snapshots import Preview, build_snapshot
from ctxlens_tui.feeds.storage.files import get_file_size
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.timeline.quota_prices import SessionQuotaUse
lazy from ctxlens_tui.feeds.index.indexer import use_index

READ_SLICE_SECONDS = 0.15
SAVE_INTERVAL_SECONDS = 20
RETRY_DELAY_SECONDS = 2.0
FIRST_PAINT_TIMEOUT_SECONDS = 1.0
JOIN_TIMEOUT_SECONDS = 2
PREVIEW_THRESHOLD_BYTES = 2**20
NOT_POSTED = sentinel("NOT_POSTED")

type Job = Callable[[], object]


class SessionKey(Struct, frozen=True):
    """Identifies the open main conversation in the index, and its login."""

    session_id: str
    transcript_path: str


class SnapshotRead(Message):
    """`snapshot` is None while there is no session to show. Of several queued messages, only the last is handled."""

    def __init__(self, snapshot: Snapshot | None, session_key: SessionKey | None = None) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.session_key = session_key  # None for a preview

    def can_replace(self, message: Message) -> bool:
        return isinstance(message, SnapshotRead)


class QuotasRead(Message):
    """The current quotas of the open session's login, or of the default login while no session is open."""

    def __init__(self, login: str, quotas: tuple[Quota, ...]) -> None:
        super().__init__()
        self.login = login
        self.quotas = quotas


class ReadFailed(Message):
    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


class NavigationEntry(Struct):
    """The main conversation or a subagent's, and the selected request in it."""

    session: Session
    cursor_index: int | None = None  # None follows the latest request


class NavigationStack:
    """The path from the main conversation to the subagent that is displayed."""

    def __init__(self, session: Session) -> None:
        self.main_session = session
        self.is_context_loaded = False  # whether the index has supplied the history shared with other sessions
        self._entries = [NavigationEntry(session)]
        if session.source.agent:
            self._entries.append(NavigationEntry(select_conversation(session)))

    @property
    def current(self) -> NavigationEntry:
        return self._entries[-1]

    @property
    def is_at_head(self) -> bool:
        """Whether the main conversation's latest state is displayed. Only then may the pane switch sessions."""
        return len(self._entries) == 1 and self.current.cursor_index is None

    def push_subagent(self, agent_id: str) -> None:
        """Display the subagent `agent_id`, unless it is already displayed."""
        session = self.current.session
        if not (isinstance(session, SubagentSession) and session.agent.id == agent_id):
            self._entries.append(NavigationEntry(SubagentSession(self.main_session, agent_id)))

    def pop_subagent(self) -> None:
        if len(self._entries) > 1:
            self._entries.pop()

    def replace_context(self, context: SessionContext) -> None:
        """Rebuild every entry's session with `context`, if it differs from the current one."""
        if context == self.main_session.context:
            return
        self._entries[0].session = self.main_session = self.main_session.replace_context(context)
        for entry in self._entries[1:]:
            assert isinstance(entry.session, SubagentSession)
            entry.session = SubagentSession(self.main_session, entry.session.agent_id)

    def move_cursor(self, target: CursorStop, direction: int) -> None:
        entry = self.current
        entry.cursor_index = move_cursor(entry.session.timeline.requests, entry.cursor_index, target, direction)

    def set_cursor(self, request_index: int, *, by_turn: bool) -> None:
        """Select `request_index`, or the end of its turn if `by_turn`. Ignore an index that is out of range."""
        requests = self.current.session.timeline.requests
        if 0 <= request_index < len(requests):
            self.current.cursor_index = find_turn_end(requests, request_index) if by_turn else request_index


class SessionWorker:
    """Owns the open session. Public methods are thread-safe, and their callbacks run on the worker's thread.

    `target` is the session to open, or the location by which to choose a session and follow its successors.
    """

    def __init__(
        self, app_paths: AppPaths, target: SessionSource | PaneLocation, clock: Callable[[], float] = time.time
    ) -> None:
        self.app_paths = app_paths
        self.first_paint = threading.Event()  # slow reads wait for this, so that they do not delay the first frame
        self._target = target
        self._clock = clock
        self._post_message: Callable[[Message], object] = lambda _: None
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None stops the thread
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._watcher = FeedWatcher(app_paths, self._jobs.put)
        self._follower = SessionFollower(app_paths, target) if isinstance(target, PaneLocation) else None
        self._paused_follower: tuple[str, SessionFollower] | None = None  # with the id of its last session
        self._prices = PriceList(app_paths)
        self._quota_tracker: QuotaTracker | None = None
        self._quota_uses: dict[str, SessionQuotaUse | None] = {}  # by session ID, of at most one session
        self._client_states: dict[str, ClientState | None] = {}

        self._stack: NavigationStack | None = None
        self._preview: Preview | None = None
        self._snapshot_options = SnapshotOptions(with_history=True)
        self._deferred_callbacks: list[Callable[[NavigationStack], object]] = []

        self._posted_state: object = NOT_POSTED  # None after posting that there is no session
        self._posted_quotas: object = NOT_POSTED
        self._is_dirty = True
        self._saved_at = time.time()

    def start_thread(self, post_message: Callable[[Message], object]) -> None:
        self._post_message = post_message
        self._thread.start()

    def stop_thread(self) -> None:
        self._jobs.put(None)
        self.first_paint.set()
        if self._thread.is_alive():
            self._thread.join(JOIN_TIMEOUT_SECONDS)

    def pin_session(self, source: SessionSource) -> None:
        """Open `source`, and stop following other sessions until the one that was being followed is opened again."""

        def run_job() -> None:
            if self._follower and self._stack:
                self._paused_follower = self._stack.main_session.source.session_id, self._follower
            followed_id, follower = self._paused_follower or ("", None)
            self._follower = follower if source.session_id == followed_id else None
            self._open_session(source)

        self._submit_update(run_job)

    def update_navigation(self, callback: Callable[[NavigationStack], object]) -> None:
        """Call `callback` to move the cursor or change the subagent. Skip it while only a preview is displayed."""

        def run_job() -> None:
            if self._stack and not self._preview:
                callback(self._stack)

        self._submit_update(run_job)

    def defer_navigation(self, callback: Callable[[NavigationStack], object]) -> None:
        """Call `callback` as `update_navigation` does, but once the open session has been read completely."""
        self._submit_update(lambda: self._deferred_callbacks.append(callback))

    def inspect_entry(self, callback: Callable[[NavigationEntry], object]) -> None:
        """Call `callback` with the displayed entry, without posting a new snapshot."""

        def run_job() -> None:
            if self._stack:
                callback(self._stack.current)

        self._jobs.put(run_job)

    def update_session(self, callback: Callable[[Session], object]) -> None:
        """Call `callback` with the main session, which it may mutate, and then post a new snapshot."""

        def run_job() -> None:
            if self._stack:
                callback(self._stack.main_session)

        self._submit_update(run_job)

    def set_snapshot_options(self, options: SnapshotOptions) -> None:
        if options != self._snapshot_options:
            self._snapshot_options = options
            self._submit_update(lambda: None)

    def set_quota_use(self, session_id: str, quota_use: SessionQuotaUse | None) -> None:
        """Price the session `session_id` with `quota_use` whenever it is open, or in dollars if that is None."""

        def run_job() -> None:
            self._quota_uses = {session_id: quota_use}
            if self._stack and not self._preview:  # later jobs of the same burst must find the new unit
                self._update_context(self._stack, self._clock())

        self._jobs.put(run_job)

    def set_client_states(self, states: dict[str, ClientState | None]) -> None:
        """Replace the state of each running session's client, by session ID."""

        def run_job() -> None:
            self._client_states = states

        self._jobs.put(run_job)

    def _submit_update(self, job: Job) -> None:
        """Enqueue `job`, and make a new snapshot follow it."""

        def run_job() -> None:
            self._is_dirty = True
            job()

        self._jobs.put(run_job)

    def _run_loop(self) -> None:
        timeout_seconds = 0.0
        while None not in (jobs := self._wait_for_jobs(timeout_seconds)):
            try:
                for job in filter(None, jobs):
                    job()
                timeout_seconds = self._poll_session()
            except Exception as error:  # the pane displays the error and keeps running
                self._report_error(error)
                timeout_seconds = RETRY_DELAY_SECONDS
        self._watcher.stop_watching()
        with suppress(Exception):
            self._save_session()

    def _wait_for_jobs(self, timeout_seconds: float) -> list[Job | None]:
        """Return all queued jobs, so that a burst of keys shares one snapshot. Return [] after `timeout_seconds`."""
        jobs = []
        with suppress(queue.Empty):
            jobs.append(self._jobs.get(timeout=timeout_seconds))
            while True:
                jobs.append(self._jobs.get_nowait())
        return jobs

    def _report_error(self, error: Exception) -> None:
        """Post `error`. Every retry posts it again, so the notification lasts as long as the snapshot is stale."""
        self._is_dirty = True
        self._post_message(ReadFailed(text.describe_error(error)))

    def _poll_session(self) -> float:
        """Read new data and post a snapshot if anything changed. Return the seconds until the next poll."""
        if self._stack is None:
            self._open_initial_session()
        self._read_changed_feeds()
        stack = self._stack
        if stack is None:
            if self._posted_state is not None:
                self._posted_state = None
                self._post_message(SnapshotRead(None))
            self._refresh_quotas(self._clock())
            return self._watcher.watch_session(None)
        files = stack.main_session.files
        if stack.current.session.read_updates(READ_SLICE_SECONDS):
            self._is_dirty = True
        unread_share = files.unread_fraction
        if unread_share and self._preview:
            self._post_message(SnapshotRead(self._preview.build_snapshot(1 - unread_share)))
            return 0
        self._preview = None
        while self._deferred_callbacks and not unread_share:
            callback = self._deferred_callbacks.pop(0)
            callback(stack)
            self._is_dirty = True
        self._post_if_changed(stack)
        self.first_paint.wait(FIRST_PAINT_TIMEOUT_SECONDS)
        is_dormant = stack.main_session.context.client_state in (ClientState.IDLE, ClientState.WAITING)
        timeout_seconds = self._watcher.watch_session(files, is_dormant=is_dormant)
        return 0 if unread_share else timeout_seconds

    def _update_context(self, stack: NavigationStack, now: float) -> None:
        """Refresh the context's quotas and their use. Load the rest from the index once the session has data."""
        context, files = stack.main_session.context, stack.main_session.files
        if not stack.is_context_loaded and (files.parsed.requests or files.log.samples):
            indexed_context = use_index(self.app_paths, lambda index: index.load_context(files))
            context = replace(indexed_context, is_superseded=context.is_superseded)
            stack.is_context_loaded = True
        quotas = self._refresh_quotas(now, files.transcript_path)
        quota_use = None if files.source.is_external else self._quota_uses.get(files.source.session_id)
        client_state = None if files.source.is_external else self._client_states.get(files.source.session_id)
        stack.replace_context(replace(context, quotas=quotas, quota_use=quota_use, client_state=client_state))

    def _refresh_quotas(self, now: float, transcript_path: str = "") -> tuple[Quota, ...]:
        """Return the quotas of the login of `transcript_path`, and post them if they have changed."""
        self._quota_tracker = self._quota_tracker or QuotaTracker(self.app_paths)
        quotas = self._quota_tracker.get_quotas(now, transcript_path)
        if (transcript_path, quotas) != self._posted_quotas:
            self._posted_quotas = transcript_path, quotas
            self._post_message(QuotasRead(get_login_profile(self.app_paths, transcript_path), quotas))
        return quotas

    def _post_if_changed(self, stack: NavigationStack) -> None:
        """Post a snapshot if the last one is stale. Otherwise save the session if a save is due."""
        now, files, entry, warning = self._clock(), stack.main_session.files, stack.current, self._watcher.warning
        self._update_context(stack, now)
        state = (
            entry.session.get_status(now),
            files.transcript.exists,
            files.error_messages,
            stack.main_session.context,
            warning,
        )
        if self._is_dirty or state != self._posted_state:
            warnings = (warning,) if warning else ()
            snapshot = build_snapshot(entry.session, now, entry.cursor_index, self._snapshot_options, warnings)
            entry.cursor_index = snapshot.cursor_index
            self._posted_state, self._is_dirty = state, False
            self._post_message(SnapshotRead(snapshot, SessionKey(files.source.session_id, files.transcript_path)))
        elif time.time() - self._saved_at > SAVE_INTERVAL_SECONDS:
            self._save_session()

    def _open_initial_session(self) -> None:
        if isinstance(self._target, SessionSource):
            self._open_session(self._target)
        elif self._follower and (source := self._follower.pick_session()):
            self._open_session(source)

    def _read_changed_feeds(self) -> None:
        """Read every changed feed, since another session's may hold quotas, a `/clear` or a better match to follow."""
        feed_paths = self._watcher.pop_changed_feeds()
        if self._quota_tracker:
            self._quota_tracker.read_feeds(*feed_paths)
        # Oldest first: a session that was just opened is unread, so it counts as ended and a later origin replaces it.
        for origin in sorted(filter(None, map(read_origin, feed_paths)), key=lambda origin: origin.at):
            if self._stack:
                self._apply_origin(origin, self._stack)

    def _apply_origin(self, origin: PayloadOrigin, stack: NavigationStack) -> None:
        """Update whether the open session is superseded, and switch to `origin`'s session if it is a better match."""
        session, log = stack.main_session, stack.main_session.log
        if origin.at > (log.written_at or 0):
            if origin.session_id == session.source.session_id:
                stack.replace_context(replace(session.context, is_superseded=False))
            elif origin.process_id and origin.process_id == log.process:
                stack.replace_context(replace(session.context, is_superseded=True))
        if self._follower and stack.is_at_head:
            has_ended = stack.main_session.get_status(self._clock()) == SessionStatus.ENDED
            if source := self._follower.handle_payload(origin, session.source, current_ended=has_ended):
                self._open_session(source)

    def _open_session(self, source: SessionSource) -> None:
        """Save the open session and replace it with `source`. Post a preview first if `source` may be slow to read."""
        self._save_session()
        self._preview, self._is_dirty = None, True
        total_bytes = sum(map(get_file_size, (source.feed, source.transcript, source.get_digest_path(self.app_paths))))
        if total_bytes > PREVIEW_THRESHOLD_BYTES or not self._prices.has_cached_prices or not source.transcript:
            self._preview = Preview(self.app_paths, source, self._clock())
            self._post_message(SnapshotRead(self._preview.build_snapshot(0)))
            self.first_paint.wait(FIRST_PAINT_TIMEOUT_SECONDS)
        context = SessionContext(is_superseded=is_superseded(self.app_paths, source))
        self._stack = NavigationStack(Session(OpenSessionFiles(self.app_paths, source), self._prices, context))

    def _save_session(self) -> None:
        self._saved_at = time.time()
        if self._stack:
            self._stack.main_session.files.save_state()
