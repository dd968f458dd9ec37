"""File operations that never block indefinitely or leave a partially written file."""

import os
import stat
import sys
import time
from _io import FileIO  # `io` itself is not loaded at startup
from _thread import get_ident
lazy from collections.abc import Callable

from ctxlens_tui.feeds.storage.slots_record import SlotsRecord

LOCK_TIMEOUT_SECONDS = 1.0
SHARING_VIOLATION_TIMEOUT_SECONDS = 1.0
HAS_SHARING_LOCKS = sys.platform == "win32"
MAX_SMALL_FILE_BYTES = 16 * 2**20


class FileSignature(SlotsRecord):
    """A file's size and modification time, used to detect changes."""

    __slots__ = ("modified_at", "size")

    def __init__(self, size: int, modified_at: float) -> None:
        self.size, self.modified_at = size, modified_at

    @classmethod
    def from_stat(cls, stat_result: os.stat_result) -> FileSignature:
        return cls(stat_result.st_size, stat_result.st_mtime)

    def __eq__(self, other: object) -> bool:
        """Compare the fields directly. The inherited method is too slow for a listing of thousands of files."""
        return type(other) is FileSignature and self.size == other.size and self.modified_at == other.modified_at

    def __str__(self) -> str:
        return f"{self.size}@{self.modified_at}"


class FileEntry:
    __slots__ = ("name", "path", "signature")

    def __init__(self, name: str, path: str, signature: FileSignature) -> None:
        self.name, self.path, self.signature = name, path, signature


def list_jsonl_files(directory: str) -> list[FileEntry]:
    """List the `.jsonl` files in `directory`, oldest first. Each `name` excludes the extension."""
    files = []
    for entry in list_directory(directory):
        try:
            if entry.name.endswith(".jsonl") and entry.is_file():
                files.append(
                    FileEntry(entry.name.removesuffix(".jsonl"), entry.path, FileSignature.from_stat(entry.stat()))
                )
        except OSError:
            continue  # deleted since the directory was scanned
    return sorted(files, key=lambda file: file.signature.modified_at)


def list_directory(directory: str) -> list[os.DirEntry[str]]:
    """List the entries of `directory`, or return [] if it is unreadable."""
    try:
        with os.scandir(directory) as iterator:
            return list(iterator)
    except OSError:
        return []


def read_signature(path: str | None) -> FileSignature | None:
    """Return the signature of the file at `path`, or None if it does not exist or is inaccessible."""
    try:
        stat_result = os.stat(path or "")
    except OSError, ValueError:
        return None
    return FileSignature.from_stat(stat_result)


def get_file_size(path: str | None) -> int:
    """Return the size of the file at `path` in bytes, or 0 if it does not exist or is inaccessible."""
    signature = read_signature(path)
    return signature.size if signature else 0


def open_regular_file(path: str, mode: str = "r") -> FileIO:
    """Open `path`, creating it with mode 0600 if `mode` allows.

    Raise OSError unless it is a regular file, because a pipe or device could block indefinitely.
    """
    if "\0" in path or (os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)):
        raise OSError(0, "Not a regular file", path)
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def read_small_file(path: str) -> bytes:
    """Return the content of `path`. Raise OSError if it is larger than MAX_SMALL_FILE_BYTES."""
    with open_regular_file(path) as file:
        if os.fstat(file.fileno()).st_size > MAX_SMALL_FILE_BYTES:
            raise OSError(0, f"Larger than {MAX_SMALL_FILE_BYTES // 2**20} MB", path)
        return file.readall()


def write_all(file: FileIO, data: bytes) -> None:
    byte_count = file.write(data)
    while byte_count < len(data):  # a short write means that the disk is full; the next write raises
        byte_count += file.write(data[byte_count:])


def replace_file(path: str, *chunks: bytes, permissions_from: str = "", durable: bool = False) -> None:
    """Replace the content of `path` with `chunks` atomically, even if this process is killed.

    The file gets the mode and owner of the file at `permissions_from`, if that exists. `durable` calls fsync first.
    """
    temporary_path = f"{path}.{os.getpid()}-{get_ident()}.tmp"
    try:
        with open_regular_file(temporary_path, "w") as file:
            for chunk in chunks:
                write_all(file, chunk)
            if durable:
                os.fsync(file.fileno())
        if permissions_from and os.path.exists(permissions_from):
            _copy_permissions(os.stat(permissions_from), temporary_path)
        _commit_temporary_file(temporary_path, path)
    except OSError:
        if os.path.isfile(temporary_path):
            os.unlink(temporary_path)
        raise


def rename_file(source: str, destination: str) -> None:
    _retry_on_sharing_violation(os.replace, source, destination)


def delete_file(path: str) -> None:
    _retry_on_sharing_violation(os.unlink, path)


def _retry_on_sharing_violation(operation: Callable[..., None], *paths: str) -> None:
    """Call `operation(*paths)`, retrying a PermissionError on Windows for SHARING_VIOLATION_TIMEOUT_SECONDS.

    Windows cannot rename or delete an open file, but readers and virus scanners close it quickly.
    """
    deadline = time.monotonic() + (SHARING_VIOLATION_TIMEOUT_SECONDS if HAS_SHARING_LOCKS else 0)
    while True:
        try:
            return operation(*paths)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.005)


def _commit_temporary_file(temporary_path: str, path: str) -> None:
    """Move `temporary_path` to `path`. On Windows, overwrite `path` instead if another process keeps it open."""
    try:
        rename_file(temporary_path, path)
    except PermissionError:
        if not HAS_SHARING_LOCKS:
            raise
        # An open file is still writable. Keep the temporary file until the copy is complete.
        with open_regular_file(temporary_path) as source, open_regular_file(path, "r+") as target:
            write_all(target, source.readall())
            target.truncate()
        delete_file(temporary_path)


def _copy_permissions(source_stat: os.stat_result, path: str) -> None:
    target_stat = os.stat(path)
    if sys.platform != "win32" and (target_stat.st_uid, target_stat.st_gid) != (source_stat.st_uid, source_stat.st_gid):
        os.chown(path, source_stat.st_uid, source_stat.st_gid)
    os.chmod(path, stat.S_IMODE(source_stat.st_mode))


def acquire_lock(file: FileIO, timeout_seconds: float = LOCK_TIMEOUT_SECONDS) -> bool:
    """Lock `file` exclusively until it is closed. Return False after `timeout_seconds`."""
    started_at = time.monotonic()
    while True:
        try:
            _try_lock(file)
        except BlockingIOError, PermissionError:
            if (elapsed := time.monotonic() - started_at) >= timeout_seconds:
                return False
            time.sleep(min(0.5, 0.001 + elapsed / 20))
        except OSError:  # the file system does not support locks
            return True
        else:
            return True


if sys.platform == "win32":
    import msvcrt

    def _try_lock(file: FileIO) -> None:
        file.seek(2**40)  # Windows cannot read a locked byte, so lock one beyond the end of any feed
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _try_lock(file: FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
