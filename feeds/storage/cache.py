"""Checksummed cache files for derived data. A missing, corrupt or outdated file is a cache miss."""

import os
import sys
from zlib import crc32

from ctxlens_tui.feeds.storage.files import open_regular_file, replace_file
from ctxlens_tui.feeds.storage.paths import AppPaths

# Increment when the parsing of transcripts or feeds changes, or when a cached value changes its meaning.
# This invalidates every cache, and every transcript that still exists is parsed again.
REVISION = 7
CHECKSUM_BYTES = 4


class CacheFile:
    """One cache entry, valid only for the same REVISION, Python version and `key`."""

    def __init__(self, app_paths: AppPaths, name: str, suffix: str, key: object = "") -> None:
        self._app_paths, self._path = app_paths, app_paths.get_cache_path(name, suffix)
        self._salt = crc32(f"{REVISION} {sys.version_info[:2]} {key}".encode())

    def read(self) -> bytes | None:
        """Return the cached data, or None if the file is unreadable or its checksum does not match."""
        try:
            with open_regular_file(self._path) as file:
                checksum, data = file.read(CHECKSUM_BYTES), file.readall()
        except OSError:
            return None
        return data if checksum == self._compute_checksum(data) else None

    def write(self, data: bytes) -> bool:
        """Replace the cached data atomically. Return False if the file cannot be written."""
        try:
            self._app_paths.create_directory(os.path.dirname(self._path))
            replace_file(self._path, self._compute_checksum(data), data)
        except OSError:
            return False
        return True

    def _compute_checksum(self, data: bytes) -> bytes:
        return crc32(data, self._salt).to_bytes(CHECKSUM_BYTES)
