"""The index's SQLite file: its schema, its rows, and recovery when it is corrupt or cannot be written.

It is derived from digests and feeds, is safe to delete, and holds no conversation text.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from zlib import crc32

import msgspec

from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.pricing import TokenUsage, get_price_data_version
from ctxlens_tui.feeds.storage import cache
from ctxlens_tui.feeds.storage.files import list_directory, open_regular_file
from ctxlens_tui.feeds.storage.paths import AppPaths

LOCK_TIMEOUT_SECONDS = 2.0
CHECKSUM_BYTES = 4
CACHE_SUFFIXES = (".line", ".feed", ".reader", ".list", ".lock", ".pid", ".done", ".jsonl", ".tmp")  # the others in use
UNAVAILABLE_CODES = (
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_PERM),
    *(sqlite3.SQLITE_READONLY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN),
)
USAGE_FIELDS = TokenUsage.__struct_fields__
_USAGE_COLUMNS = ", ".join(f"{name} REAL NOT NULL" for name in USAGE_FIELDS)

USD_PRICES, WEIGHTS = "usd", "weight"  # the values of `price.unit`. WEIGHTS has a read weight of 1

# The ids of rates, sources and segments are hashes of what they stand for, so that workers can make rows on their own.
TABLES = frozendict(
    state="(write_count INTEGER NOT NULL, deduplicated_count INTEGER NOT NULL)",
    session="""(
        key TEXT PRIMARY KEY,
        allocated_usd REAL NOT NULL,  -- what its segments add up to, to detect corruption
        summary BLOB NOT NULL, lineage BLOB NOT NULL, simulation_input BLOB, quota_input BLOB)""",
    rate="(id INTEGER PRIMARY KEY, model TEXT NOT NULL)",
    price=f"(rate_id INTEGER, unit TEXT, {_USAGE_COLUMNS}, PRIMARY KEY (rate_id, unit)) WITHOUT ROWID",
    cost_source="""(
        id INTEGER PRIMARY KEY, kind TEXT NOT NULL, tool TEXT NOT NULL, file TEXT NOT NULL, command TEXT NOT NULL,
        server TEXT NOT NULL, skill TEXT NOT NULL, agent TEXT NOT NULL, subcommand TEXT NOT NULL)""",
    segment=f"""(  -- the requests of one conversation that have every column up to agent_type in common
        id INTEGER PRIMARY KEY, session_key TEXT NOT NULL, session_id TEXT NOT NULL, file_directory TEXT NOT NULL,
        day TEXT NOT NULL, directory TEXT NOT NULL, repository TEXT NOT NULL, rate_id INTEGER NOT NULL,
        cost_factor REAL NOT NULL,  -- Claude Code's own total over the list price, where it was lower
        branch TEXT NOT NULL, slash_command TEXT NOT NULL, agent_id TEXT NOT NULL, agent_type TEXT NOT NULL,
        first_at REAL NOT NULL, last_at REAL NOT NULL, {_USAGE_COLUMNS},
        missed_5m REAL NOT NULL, missed_1h REAL NOT NULL,  -- the writes that were cache misses
        client_usd REAL NOT NULL,  -- what Claude Code counted beyond the recorded tokens
        unpriced_requests INTEGER NOT NULL, unpriced_tokens INTEGER NOT NULL, missing_agents INTEGER NOT NULL,
        uses TEXT NOT NULL)""",
    charge=f"""(
        segment_id INTEGER, source_id INTEGER, {_USAGE_COLUMNS}, client_usd REAL NOT NULL,
        added_tokens INTEGER NOT NULL, call_count INTEGER NOT NULL,
        request_index INTEGER NOT NULL,  -- of the request that added the source's largest item
        PRIMARY KEY (segment_id, source_id)) WITHOUT ROWID""",
)
type TableRows = dict[str, list[tuple[object, ...]]]


class CorruptIndexError(CtxlensError, sqlite3.DatabaseError):
    """The index fails a check that SQLite does not make."""


class Database:
    """One connection, for one thread at a time. Without `app_paths`, the database is in memory."""

    def __init__(self, app_paths: AppPaths | None = None) -> None:
        self._app_paths = app_paths
        self._connection: sqlite3.Connection | None = None

    @property
    def connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = sqlite3.connect(
                self._create_file(), timeout=LOCK_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False
            )
            self._prepare(self._connection)
        return self._connection

    def run_operation[Result](self, operation: Callable[[], Result]) -> Result:
        """Return `operation()`. After a failure it is repeated on a new file, and then in memory."""
        for is_last_on_disk in (False, True):
            try:
                return operation()
            except sqlite3.Error as error:
                self.close()
                if is_last_on_disk or getattr(error, "sqlite_errorcode", 0) & 0xFF in UNAVAILABLE_CODES:
                    break
                self._delete_files()
        self._app_paths = None
        return operation()

    def release_file(self) -> None:
        """Close the connection until the next use, unless the database is in memory and would be lost."""
        if self._app_paths:
            self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    @contextmanager
    def begin_transaction(self, *, writes: bool = False) -> Iterator[sqlite3.Connection]:
        """A reader sees one state of the file throughout, and waits for no writer."""
        connection = self.connection
        connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        try:
            yield connection
            connection.execute("COMMIT")
        finally:
            if connection.in_transaction:
                connection.execute("ROLLBACK")

    def insert_rows(self, rows: TableRows) -> None:
        """Rates, prices and sources are shared between sessions, so those that exist are skipped."""
        for table, values in rows.items():
            if values:
                placeholders = ", ".join("?" * len(values[0]))
                self.connection.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({placeholders})", values)

    def delete_session(self, key: str) -> None:
        execute = self.connection.execute
        execute("DELETE FROM charge WHERE segment_id IN (SELECT id FROM segment WHERE session_key = ?)", (key,))
        execute("DELETE FROM segment WHERE session_key = ?", (key,))
        execute("DELETE FROM session WHERE key = ?", (key,))

    def _create_file(self) -> str:
        """Return the path to connect to. The file is created here, as SQLite would not make it private."""
        if self._app_paths is None:
            return ":memory:"
        path = get_index_path(self._app_paths)
        try:
            if not os.path.isfile(path):  # closing another descriptor would drop this process's locks on it
                self._app_paths.create_directory(self._app_paths.cache_directory)
                open_regular_file(path, "a").close()
        except OSError:
            self._app_paths = None
            return ":memory:"
        return path

    def _prepare(self, connection: sqlite3.Connection) -> None:
        """There are no migrations: an index of another revision or price list is emptied."""
        for pragma in ("synchronous = NORMAL", "temp_store = MEMORY", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")
        version = crc32(f"{cache.REVISION} {get_price_data_version()} {TABLES}".encode()) // 2
        if connection.execute("PRAGMA user_version").fetchone()[0] == version:
            return
        connection.execute("PRAGMA journal_mode = WAL")
        with self.begin_transaction(writes=True):
            if connection.execute("PRAGMA user_version").fetchone()[0] != version:  # another process may have won
                _create_tables(connection, version)
                self._delete_unused_caches()

    def _delete_unused_caches(self) -> None:
        """A cache of a kind that is no longer written would otherwise keep its paths and labels for ever."""
        for entry in list_directory(self._app_paths.cache_directory) if self._app_paths else ():
            if (
                not (entry.name.endswith(CACHE_SUFFIXES) or entry.name.startswith("index."))
                or entry.name == "summaries.list"
            ):
                with suppress(OSError):
                    os.unlink(entry.path)

    def _delete_files(self) -> None:
        if self._app_paths is None:
            return
        for suffix in ("-wal", "-shm", ""):
            with suppress(OSError):
                os.unlink(get_index_path(self._app_paths) + suffix)


def get_index_path(app_paths: AppPaths) -> str:
    return app_paths.get_cache_path("index", "sqlite3")


def encode_blob(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return crc32(data).to_bytes(CHECKSUM_BYTES) + data


def decode_blob[Value](blob: object, value_type: type[Value]) -> Value:
    """Raise CorruptIndexError unless `blob` has the checksum that `encode_blob` gave it."""
    if isinstance(blob, bytes):
        data = memoryview(blob)[CHECKSUM_BYTES:]
        if crc32(data).to_bytes(CHECKSUM_BYTES) == blob[:CHECKSUM_BYTES]:
            return msgspec.msgpack.decode(data, type=value_type)
    raise CorruptIndexError(f"a stored {value_type.__name__} does not match its CRC-32")


def _create_tables(connection: sqlite3.Connection, version: int) -> None:
    for (table,) in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
        connection.execute(f'DROP TABLE "{table}"')
    for table, columns in TABLES.items():
        connection.execute(f"CREATE TABLE {table} {columns}")
    connection.execute("CREATE INDEX segment_session ON segment (session_key)")
    connection.execute("INSERT INTO state VALUES (0, 0)")
    connection.execute(f"PRAGMA user_version = {version}")
