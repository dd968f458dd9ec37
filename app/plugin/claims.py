"""Lets one of several processes claim a job, such as an alert's toast or command, by creating a file for it."""

import os
import time
from contextlib import suppress
from zlib import crc32

from ctxlens_tui.feeds.storage.files import list_directory, open_regular_file, read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths

CLAIM_FILE_PREFIX = "claim-"
MAX_CLAIM_AGE_SECONDS = 32 * 86_400  # exceeds the longest quota period


class JobClaims:
    """The claims of one `job_type`. Jobs of different types with the same key are claimed independently."""

    def __init__(self, app_paths: AppPaths, job_type: str) -> None:
        self._app_paths = app_paths
        self._job_type = job_type

    def is_claimed(self, key: str) -> bool:
        return os.path.exists(self._get_path(key))

    def claim_job(self, key: str) -> bool:
        """Return whether this call is the first to claim `key`. Raise OSError if the claim cannot be written."""
        self._app_paths.create_directory(self._app_paths.cache_directory)
        try:
            open_regular_file(self._get_path(key), "x").close()
        except FileExistsError:
            return False
        for entry in list_directory(self._app_paths.cache_directory):
            if entry.name.startswith(CLAIM_FILE_PREFIX):
                _delete_if_older(entry.path, time.time() - MAX_CLAIM_AGE_SECONDS)
        return True

    def release_claim(self, key: str, claimed_before: float) -> None:
        """Let `key` be claimed again, if its claim is older than the timestamp `claimed_before`."""
        _delete_if_older(self._get_path(key), claimed_before)

    def _get_path(self, key: str) -> str:
        checksum = crc32(f"{self._job_type} {key}".encode(errors="replace"))
        return self._app_paths.get_cache_path(f"{CLAIM_FILE_PREFIX}{checksum:08x}", "done")


def _delete_if_older(path: str, cutoff: float) -> None:
    if (signature := read_signature(path)) and signature.modified_at < cutoff:
        with suppress(OSError):
            os.unlink(path)
