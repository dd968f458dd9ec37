"""Reads one session's feed and transcript incrementally."""

import time
from collections.abc import Callable

from ctxlens_tui.feeds.readers.environment import ProjectSpan, list_project_spans, record_settings, resolve_checkout
from ctxlens_tui.feeds.readers.feed_log import FeedFile, FeedLog
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.readers.transcript_reader import TranscriptFile
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.storage.paths import AppPaths, sanitize_local_path
from ctxlens_tui.feeds.storage.profiles import choose_transcript, get_profile
from ctxlens_tui.feeds.transcript.records import ParsedSession
lazy from ctxlens_tui.feeds.transcript.context_table import ContextTable

PREVIEW_BYTES = 2**17


class OpenSessionFiles:
    """The readers of the feed and the transcript of one session."""

    def __init__(self, app_paths: AppPaths, source: SessionSource, *, preview: bool = False) -> None:
        """With `preview`, read only the end of each file, so that the time does not depend on their size."""
        self.app_paths, self.source = app_paths, source
        self.feed = FeedFile(app_paths, source.feed, source.session_id, preview_bytes=PREVIEW_BYTES if preview else 0)
        self.transcript = TranscriptFile(
            app_paths, None if preview else source.get_digest_path(app_paths), read_only=bool(source.archive_path)
        )
        self.transcript.is_subagent_transcript = source.is_subagent_transcript
        self._missing_transcript_path: str | None = None
        self._has_recorded_environment = False
        self.revision = 0  # incremented whenever `log` or `parsed` changes
        self._update_transcript_path()

    @property
    def log(self) -> FeedLog:
        return self.feed.log

    @property
    def parsed(self) -> ParsedSession:
        return self.transcript.parsed

    @property
    def transcript_path(self) -> str:
        """The transcript's path according to the feed, or else the path that is being read."""
        return self.log.transcript or self.transcript.path

    @property
    def profile(self) -> str:
        """The Claude Code configuration directory that the session ran under, or "" if that is not known."""
        return get_profile(self.transcript_path)

    @property
    def unread_fraction(self) -> float:
        unread_bytes = self.feed.unread_bytes + self.transcript.unread_bytes
        if not unread_bytes:
            return 0
        return unread_bytes / (unread_bytes + self.feed.read_bytes + self.transcript.read_bytes)

    @property
    def error_messages(self) -> list[str]:
        """A message for each file that could not be read or saved."""
        transcript = self.transcript
        problems = (self.feed.problem, transcript.problem, transcript.subagents.problem, transcript.digest_problem)
        return [problem for problem in problems if problem]

    def read_new_data(self, deadline: float) -> bool:
        """Read new data until `deadline` on the monotonic clock, and return whether anything changed.

        Each file gets one read even after the deadline, so False always means that no unread data remains.
        """
        changed = _read_until(self.feed.read_chunk, deadline)
        self._update_transcript_path()
        changed = _read_until(self.transcript.read_chunk, deadline) or changed
        if not (changed and self.unread_fraction):
            changed = self.transcript.read_subagents() or changed
            if changed or not self._has_recorded_environment:
                self._record_environment()
        if changed:
            self.revision += 1
        return changed

    def apply_exact_count(self, table: ContextTable) -> bool:
        """Replace the estimated fixed categories with `table`. Return False if it describes another window."""
        self.revision += 1
        return self.transcript.apply_exact_count(table)

    def list_project_spans(self) -> list[ProjectSpan]:
        """Return the periods that the session spent in each working directory, in order.

        A checkout is resolved here only if the session has no digest, or only an archived one, to record it in.
        """
        parsed, directories = self.parsed, self._list_directories()
        checkouts = {
            path: parsed.checkouts.get(path) or resolve_checkout(path, parsed, self._read_first_payload())
            for path in directories
        }
        return list_project_spans(parsed, directories[0], checkouts)

    def read_preview(self) -> None:
        """Read the end of the feed, or the end of the transcript if the feed has no samples."""
        self.revision += 1
        while self.feed.read_chunk():
            pass
        if not self.log.samples:
            self._update_transcript_path()
            self.transcript.skip_to_end(PREVIEW_BYTES)
            while self.transcript.read_chunk():
                pass

    def save_state(self) -> None:
        self.feed.save()
        self.transcript.save()

    def _record_environment(self) -> None:
        """Add the checkouts of new working directories and the current compaction settings to the digest."""
        self._has_recorded_environment = True
        parsed, profile = self.parsed, get_profile(self.transcript.path)
        if not parsed.requests or self.source.archive_path:
            return
        new_directories = [path for path in self._list_directories() if path not in parsed.checkouts]
        for path in new_directories:
            parsed.checkouts[path] = resolve_checkout(path, parsed, self._read_first_payload())
        changed = bool(new_directories)
        if profile and not self.source.is_external:
            changed = record_settings(parsed, AppPaths(self.app_paths.data_directory, profile)) or changed
        if changed:
            self.transcript.mark_unsaved()

    def _list_directories(self) -> list[str]:
        """Return the working directories in order. A feed that began late may have begun after a `/cd`."""
        log, parsed = self.log, self.parsed
        is_feed_late = bool(parsed.relocations) and not log.includes_start
        first_directory = parsed.project if is_feed_late else log.project or parsed.project
        return [first_directory, *(relocation.directory for relocation in parsed.relocations)]

    def _read_first_payload(self) -> FeedRecord | None:
        snapshot = self.log.samples[0].snapshot if self.log.samples else self.log.latest
        return self.feed.read_record_at(snapshot.offset) if snapshot else None

    def _update_transcript_path(self) -> None:
        """Choose among the transcript's known paths, or search by session id if none of them exists."""
        expected_path = sanitize_local_path(self.log.transcript) or self.source.transcript or self.transcript.path
        if existing_path := choose_transcript([expected_path, self.source.transcript or "", self.transcript.path]):
            self.transcript.set_path(existing_path)
        elif expected_path != self._missing_transcript_path:
            self._missing_transcript_path = expected_path  # search once, not at every refresh
            self.transcript.set_path(self.app_paths.find_transcript(self.source.session_id) or expected_path)


def _read_until(read_chunk: Callable[[], bool], deadline: float) -> bool:
    changed = False
    while read_chunk():
        changed = True
        if time.monotonic() >= deadline:
            break
    return changed
