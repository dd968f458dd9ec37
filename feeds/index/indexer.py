"""Keeps the index up to date with the sessions' files. Workers return rows, and one process writes them."""

import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, cached_property, partial
from itertools import batched
lazy import multiprocessing
lazy import threading
lazy from concurrent.futures import ProcessPoolExecutor

from msgspec.structs import replace

from ctxlens_tui.feeds.discovery.catalog import SessionFiles, can_share_history, find_session_files, list_sessions
from ctxlens_tui.feeds.discovery.origin import PayloadOrigin
from ctxlens_tui.feeds.index.database import Database, decode_blob
from ctxlens_tui.feeds.index.summary import IndexRows, IndexTask, SessionSummary, get_time_zone
from ctxlens_tui.feeds.pricing import PriceList
from ctxlens_tui.feeds.readers.environment import label_paths
from ctxlens_tui.feeds.readers.source import SessionStatus, get_session_status
from ctxlens_tui.feeds.storage.paths import AppPaths, get_archived_session_id, sanitize_file_stem
from ctxlens_tui.feeds.storage.profiles import save_profiles
from ctxlens_tui.feeds.timeline.shared_history import NO_SHARED_HISTORY, Lineage, resolve_shared_histories
lazy from ctxlens_tui.feeds.index.session_rows import read_session_rows
lazy from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
lazy from ctxlens_tui.feeds.session.session import SessionContext
lazy from ctxlens_tui.feeds.timeline.timeline import build_lineage
lazy from ctxlens_tui.feeds.transcript.excerpts import read_session_name

SESSIONS_LEARNED_FROM = 20
SESSIONS_PER_TRANSACTION = 16
# Each takes about 40 MB. The Windows code has been run only under Wine, where a pool's wake-up pipe hangs.
MAX_PROCESSES = 1 if sys.platform == "win32" else 3
START_METHOD = "fork" if sys.platform == "linux" else None  # a forked worker has the parent's imports already
MIN_PARALLEL_BYTES = 16 * 2**20
SESSION_OVERHEAD_BYTES = 2**17  # opening a session and writing its digest take as long as reading this much
BATCHES_PER_PROCESS = 40
type ProgressReporter = Callable[[Iterable[IndexRows], int], Iterable[IndexRows]]  # passes on that many results


class SessionIndex:
    """Every session's summary and usage. Use it on one thread at a time, and only inside `run_operation`."""

    def __init__(self, app_paths: AppPaths) -> None:
        self.app_paths, self.database = app_paths, Database(app_paths)
        self.sessions: dict[str, SessionFiles] = {}  # by key, newest first, as of the last scan
        self._summaries: dict[str, SessionSummary] = {}
        self._with_usage = False
        self._names: dict[tuple[str, int, int, int], str] = {}

    @cached_property
    def prices(self) -> PriceList:
        return PriceList(self.app_paths)

    def run_operation[Result](self, operation: Callable[[SessionIndex], Result]) -> Result:
        """Return `operation(self)`. It must begin with a scan, as it is repeated on an empty index after a failure."""
        return self.database.run_operation(lambda: operation(self))

    def scan_sessions(self, *, with_usage: bool = False) -> list[SessionFiles]:
        """Return the sessions whose rows are out of date, newest first. `with_usage` applies until the next scan."""
        # The rows are read before the files are listed, so that another process's new session is not taken for gone.
        self._reload_summaries()
        self.sessions, self._with_usage = {listed.name: listed for listed in list_sessions(self.app_paths)}, with_usage
        if deleted := self._summaries.keys() - self.sessions.keys():
            self._delete_sessions(deleted)
        return [
            listed
            for listed in self.sessions.values()
            if not self._is_current(self._summaries.get(listed.name), listed)
        ]

    def update_session(self, listed: SessionFiles, is_cancelled: Callable[[], bool] = bool) -> None:
        if rows := read_session_rows(self.app_paths, self._build_task(listed), self.prices, is_cancelled):
            self._write_rows([rows])

    def update_all(self, *, with_usage: bool = False, report_progress: ProgressReporter = lambda rows, _: rows) -> None:
        """Update every session, on several cores. It may fork, so call it only where there are no threads."""
        self._run_tasks(list(map(self._build_task, self.scan_sessions(with_usage=with_usage))), report_progress)
        if self.save_profiles():
            self._run_tasks(list(map(self._build_task, self.scan_sessions(with_usage=with_usage))), report_progress)
        self.deduplicate_requests(partial(self._run_tasks, report_progress=report_progress, replaces=True))

    def update_selected(self, session_ids: Iterable[str]) -> bool:
        """Scan and update only `session_ids`. Return False if what they share with other sessions is not yet known."""
        found = filter(None, (find_session_files(self.app_paths, session_id) for session_id in session_ids))
        self.sessions, self._with_usage = {listed.name: listed for listed in found}, False
        self._summaries = {key: summary for key in self.sessions if (summary := self._load_summary(key))}
        stale = [
            listed for key, listed in self.sessions.items() if not self._is_current(self._summaries.get(key), listed)
        ]
        write_count, deduplicated_count = self._read_write_counts()
        # The history that a session copied arrives with its first requests.
        has_requests = all(
            listed.name in self._summaries and self._summaries[listed.name].has_digest for listed in stale
        )
        if write_count != deduplicated_count or not has_requests:
            return False
        self._reread_sessions(list(map(self._build_task, stale)))
        return True

    def save_profiles(self) -> bool:
        """Remember the current profile and those that sessions name. After True, a scan can find more sessions."""
        current = os.path.realpath(self.app_paths.claude_directory)
        named = {summary.profile for summary in self._summaries.values()}
        save_profiles(self.app_paths, [current])
        return save_profiles(self.app_paths, named - {current})

    def deduplicate_requests(self, run_tasks: Callable[[list[IndexTask]], None] | None = None) -> None:
        """Leave each request to the one session that made it. Call it once every session is up to date."""
        connection = self.database.connection
        write_count, deduplicated_count = self._read_write_counts()
        if write_count != deduplicated_count:
            self._reload_summaries()
            (run_tasks or self._reread_sessions)(self._find_misattributed(self._load_lineages(), self.sessions))
            connection.execute("UPDATE state SET deduplicated_count = ?", (write_count,))

    def load_context(self, files: OpenSessionFiles, *, reads_newest: bool = False) -> SessionContext:
        """Return what the session in `files` has from the others, reading those that it may be related to.

        Compaction costs are learned from the newest sessions. Without `reads_newest`, only those already read count.
        """
        source = files.source
        if source.is_external:
            return SessionContext()
        key = source.session_id if source.archive_path else sanitize_file_stem(source.session_id)
        stale = [listed for listed in self.scan_sessions() if listed.name != key]
        newest = [other for other in self.sessions if other != key][:SESSIONS_LEARNED_FROM]
        for listed in stale:
            if (reads_newest and listed.name in newest) or can_share_history(files, listed):
                self.update_session(listed)
        lineages = self._load_lineages() | {key: build_lineage(files.log, files.parsed)}
        if reads_newest:  # a fork must not count its parent's compactions again
            self._reread_sessions(self._find_misattributed(lineages, newest))
        samples = (
            sample
            for other in newest
            if other in self._summaries
            for sample in self._summaries[other].compaction_samples
        )
        return SessionContext(shared_history=resolve_shared_histories(lineages)[key], compaction_samples=tuple(samples))

    def list_indexed(self) -> list[SessionSummary]:
        """Return the summaries of the last scan that have been read, without their names and present status."""
        return [self._summaries[key] for key in self.sessions if key in self._summaries and not self._is_redundant(key)]

    def list_summaries(self, now: float) -> list[SessionSummary]:
        """Return every session of the last scan, with its name and status as far as they are known."""
        origins = sorted(
            (summary.origin for summary in self._summaries.values() if summary.origin), key=lambda origin: origin.at
        )
        newest = {origin.process_id: origin for origin in origins if origin.process_id}
        labels = label_paths({summary.project for summary in self._summaries.values()})
        summaries = []
        for key, listed in self.sessions.items():
            if (summary := self._summaries.get(key)) is None:
                summaries.append(SessionSummary(key, key, listed.modified_at))
            elif not self._is_redundant(key):
                status = SessionStatus.ENDED if listed.archive_path else _get_status(summary, newest, now)
                name, label = self.read_name(summary, listed.transcript_path or ""), labels[summary.project]
                summaries.append(replace(summary, status=status, name=name, project_label=label))
        return summaries

    def read_name(self, summary: SessionSummary, transcript: str) -> str:
        """A title or a prompt is conversation text, so it is read from `transcript`. Any thread may call this."""
        position = (transcript, summary.title_row, summary.prompt_row, summary.prompt_block)
        if not summary.name and position not in self._names:
            self._names[position] = read_session_name(*position)
        return summary.name or self._names[position]

    def _read_write_counts(self) -> tuple[int, int | None]:
        """Return the number of writes so far, and the number at the last deduplication."""
        return self.database.connection.execute("SELECT * FROM state").fetchone() or (0, None)

    def _is_current(self, summary: SessionSummary | None, listed: SessionFiles) -> bool:
        if summary is None or summary.version != listed.version or (summary.has_digest and not listed.digest):
            return False
        return not self._with_usage or (summary.usage is not None and summary.usage.time_zone == get_time_zone())

    def _build_task(self, listed: SessionFiles) -> IndexTask:
        summary = self._summaries.get(listed.name)
        return IndexTask(listed, summary.shared_history if summary else NO_SHARED_HISTORY, self._with_usage)

    def _find_misattributed(self, lineages: dict[str, Lineage], keys: Iterable[str]) -> list[IndexTask]:
        """Return a task for each of `keys` that was read before it was known what it shares with others."""
        shared = resolve_shared_histories(lineages)
        summaries = (self._summaries[key] for key in keys if key in self._summaries)
        return [
            IndexTask(self.sessions[summary.key], shared[summary.key], self._with_usage or summary.usage is not None)
            for summary in summaries
            if shared.get(summary.key, summary.shared_history) != summary.shared_history
        ]

    def _reread_sessions(self, tasks: list[IndexTask]) -> None:
        self._write_rows(
            filter(None, (read_session_rows(self.app_paths, task, self.prices) for task in tasks)), replaces=True
        )

    def _run_tasks(self, tasks: list[IndexTask], report_progress: ProgressReporter, *, replaces: bool = False) -> None:
        if tasks:
            with closing(_read_in_parallel(self.app_paths, tasks)) as results:
                self._write_rows(report_progress(results, len(tasks)), replaces=replaces)

    def _write_rows(self, results: Iterable[IndexRows], *, replaces: bool = False) -> None:
        """Without `replaces`, current rows from another process stay, as it may have deduplicated them already."""
        for batch in batched(results, SESSIONS_PER_TRANSACTION, strict=False):
            with self.database.begin_transaction(writes=True) as connection:
                for rows in batch:
                    key = rows.summary.key
                    stored = None if replaces else self._load_summary(key)
                    if stored and self._is_current(stored, self.sessions[key]):
                        self._summaries[key] = stored
                        continue
                    self.database.delete_session(key)
                    self.database.insert_rows(rows.tables)
                    self._summaries[key] = rows.summary
                if not replaces:
                    connection.execute("UPDATE state SET write_count = write_count + 1")

    def _delete_sessions(self, keys: set[str]) -> None:
        with self.database.begin_transaction(writes=True) as connection:
            for key in keys:
                self.database.delete_session(key)
                del self._summaries[key]
            connection.execute("DELETE FROM cost_source WHERE id NOT IN (SELECT source_id FROM charge)")
            connection.execute("UPDATE state SET write_count = write_count + 1")

    def _load_summary(self, key: str) -> SessionSummary | None:
        row = self.database.connection.execute("SELECT summary FROM session WHERE key = ?", (key,)).fetchone()
        return decode_blob(row[0], SessionSummary) if row else None

    def _reload_summaries(self) -> None:
        rows = self.database.connection.execute("SELECT summary FROM session").fetchall()
        self._summaries = {summary.key: summary for summary in (decode_blob(blob, SessionSummary) for (blob,) in rows)}

    def _load_lineages(self, session_id: str = "") -> dict[str, Lineage]:
        """Return the lineages of the sessions whose keys begin with `session_id`."""
        rows = self.database.connection.execute(
            "SELECT key, lineage FROM session WHERE instr(key, ?) = 1", (session_id,)
        )
        return {key: decode_blob(blob, Lineage) for key, blob in rows}

    def _is_redundant(self, key: str) -> bool:
        """Whether `key` is an archived digest that has nothing which its session, or a fuller archived one, lacks."""
        if not self.sessions[key].archive_path:
            return False
        lineages = self._load_lineages(session_id := get_archived_session_id(key))
        request_keys = set(lineages.get(key, Lineage()).request_keys)
        return bool(request_keys) and any(
            other_key == session_id or (len(other.request_keys), other_key) > (len(request_keys), key)
            for other_key, other in lineages.items()
            if session_id in (other_key, get_archived_session_id(other_key))
            and request_keys.issubset(other.request_keys)
        )


def use_index[Result](app_paths: AppPaths, operation: Callable[[SessionIndex], Result]) -> Result:
    """Open the index, return `operation(index)` as `run_operation` does, and close it."""
    index = SessionIndex(app_paths)
    with closing(index.database):
        return index.run_operation(operation)


def _get_status(summary: SessionSummary, newest: dict[str, PayloadOrigin], now: float) -> SessionStatus:
    """`newest` is the last payload of each process, which ends that process's other sessions."""
    origin = summary.origin
    if origin is None:
        return get_session_status(now, summary.active_at, None, "")
    is_superseded = newest.get(origin.process_id, origin) is not origin
    return (
        SessionStatus.ENDED
        if is_superseded
        else get_session_status(now, summary.active_at, origin.at, origin.process_id)
    )


def _read_in_parallel(app_paths: AppPaths, tasks: list[IndexTask]) -> Generator[IndexRows]:
    tasks, done_count = sorted(tasks, key=lambda task: -task.files.size), 0
    process_count = min(MAX_PROCESSES, os.cpu_count() or 1, len(tasks))
    read = partial(_read_rows, app_paths.data_directory, app_paths.claude_directory)
    if process_count > 1 and sum(task.files.size + SESSION_OVERHEAD_BYTES for task in tasks) > MIN_PARALLEL_BYTES:
        with suppress(OSError, RuntimeError):  # a sandbox may allow no processes, and one may be killed
            for rows in _map_in_processes(read, tasks, process_count):
                yield rows
                done_count += 1
    yield from map(read, tasks[done_count:])


def _map_in_processes(
    read: Callable[[IndexTask], IndexRows], tasks: list[IndexTask], process_count: int
) -> Iterator[IndexRows]:
    pool = ProcessPoolExecutor(process_count, multiprocessing.get_context(START_METHOD), _exit_with_parent)
    try:
        yield from pool.map(read, tasks, chunksize=1 + len(tasks) // (process_count * BATCHES_PER_PROCESS))
    finally:
        pool.shutdown(cancel_futures=True)


def _read_rows(data_directory: str, claude_directory: str, task: IndexTask) -> IndexRows:
    rows = read_session_rows(
        AppPaths(data_directory, claude_directory), task, _get_price_list(data_directory, claude_directory)
    )
    assert rows  # only a cancelled read returns None
    return rows


@cache
def _get_price_list(data_directory: str, claude_directory: str) -> PriceList:
    return PriceList(AppPaths(data_directory, claude_directory))


def _exit_with_parent() -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive a parent that is killed."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()
