"""A session's environment outside its transcript: its projects, repositories and compaction settings.

Repositories and settings are recorded in the parsed session, so that later changes do not alter past results.
"""

import os
import posixpath
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf

from msgspec import Struct

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.payload.window import ENABLED_SETTING, WINDOW_SETTING
from ctxlens_tui.feeds.storage.claude_settings import ClaudeSettings, list_settings_paths, read_settings
from ctxlens_tui.feeds.storage.feed_format import WINDOW_VARIABLES, FeedRecord
from ctxlens_tui.feeds.storage.files import read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths, find_repository, normalize_directory, sanitize_local_path
from ctxlens_tui.feeds.transcript.records import Checkout, ParsedSession, SettingsVersion

MAX_VALUE_LENGTH = 40


class ProjectSpan(Struct, array_like=True, frozen=True):
    """The working directory of a session from `since` until its next `/cd`."""

    directory: str = ""
    repository: str = ""
    subdirectory: str = ""
    since: float = -inf

    @property
    def main_directory(self) -> str:
        """`directory` as it would be in the repository's main checkout, with forward slashes."""
        return posixpath.join(self.repository.replace("\\", "/"), self.subdirectory).rstrip("/")

    def matches_project(self, project: str) -> bool:
        """Return whether `project` is empty, or equals trailing path components of the directory or repository."""
        return not project or matches_path(self.directory, project) or matches_path(self.repository, project)


def matches_path(path: str, project: str) -> bool:
    path, project = path.replace("\\", "/"), normalize_directory(project).replace("\\", "/")
    return path == project or path.endswith(f"/{project}")


def list_project_spans(
    parsed: ParsedSession, first_directory: str, checkouts: dict[str, Checkout]
) -> list[ProjectSpan]:
    """Return the spans in order. `checkouts` must have every directory of the session."""
    starts = [(first_directory, -inf)]
    for relocation in parsed.relocations:
        if relocation.request == 0:
            starts = [(relocation.directory, -inf)]
        elif relocation.request < len(parsed.requests) and (at := parsed.requests[relocation.request].at):
            starts.append((relocation.directory, max(at, starts[-1][1])))
    return [
        ProjectSpan(normalize_directory(path), checkouts[path].repository, checkouts[path].subdirectory, since)
        for path, since in starts
    ]


def get_span_at(spans: Sequence[ProjectSpan], at: float) -> ProjectSpan:
    return spans[0] if len(spans) == 1 else spans[bisect_right(spans, at, key=lambda span: span.since) - 1]


def label_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to its shortest unique suffix of components, such as `acme/api`."""
    components = {path: path.replace("\\", "/").rstrip("/").split("/") for path in paths}
    labels: dict[str, str] = {}
    for length in range(1, max(map(len, components.values()), default=0) + 1):
        suffixes = {path: "/".join(parts[-length:]) for path, parts in components.items()}
        counts = Counter(suffixes.values())
        labels = {path: suffix for path, suffix in suffixes.items() if counts[suffix] == 1} | labels
        if len(labels) == len(components):
            break
    return {path: labels.get(path, path) for path in components}


def resolve_checkout(directory: str, parsed: ParsedSession, payload: FeedRecord | None) -> Checkout:
    """Return the checkout of `directory`: from `payload`, else from the disk, else from the transcript's worktrees."""
    on_disk = Checkout(*find_repository(directory))
    if payload and payload.repository and normalize_directory(payload.project) == normalize_directory(directory):
        return on_disk if on_disk.repository == payload.repository else Checkout(payload.repository)
    if not os.path.isdir(sanitize_local_path(directory)):
        for worktree, entered_from in parsed.worktrees.items():
            if directory == worktree or directory.startswith((f"{worktree}/", f"{worktree}\\")):
                subdirectory = directory[len(worktree) + 1 :].replace("\\", "/")
                return Checkout(find_repository(entered_from)[0], subdirectory)
    return on_disk


def record_settings(parsed: ParsedSession, app_paths: AppPaths) -> bool:
    """Append to `parsed` each new version of a settings file, and return whether there was one.

    A version written after the last request did not affect the session, and is skipped.
    """
    last_request_at = parsed.requests[-1].at or 0
    recorded = {version.path: version for version in parsed.settings}
    directory = parsed.relocations[-1].directory if parsed.relocations else parsed.project
    paths, version_count = list_settings_paths(app_paths, sanitize_local_path(directory)), len(parsed.settings)
    for rank, path in enumerate(dict.fromkeys([*paths, *recorded])):
        signature, previous = read_signature(path) if path in paths else None, recorded.get(path)
        settings = _select_compaction_settings(read_settings(path)) if signature else {}
        if settings == (previous.settings if previous else {}):
            continue
        written_at = signature.modified_at if signature else _get_deletion_time(path)
        if (previous.written_at if previous else 0) < written_at <= last_request_at:
            parsed.settings.append(SettingsVersion(path, rank, written_at, settings))
    return len(parsed.settings) > version_count


def get_settings_at(parsed: ParsedSession, at: float) -> ClaudeSettings:
    """Return the recorded settings that were in force at time `at`."""
    latest = {version.path: version for version in parsed.settings if version.written_at <= at}
    return ClaudeSettings.from_files(
        {version.path: version.settings for version in sorted(latest.values(), key=lambda version: version.rank)}
    )


def _get_deletion_time(path: str) -> float:
    """Return the parent directory's modification time, an upper bound on when `path` was deleted."""
    signature = read_signature(os.path.dirname(path))
    return signature.modified_at if signature else 0


def _select_compaction_settings(file_settings: values.JsonDict) -> values.JsonDict:
    """Return only the compaction keys of `file_settings`, because a settings file may contain secrets."""
    by_model = values.parse_dict(file_settings.get("modelSettings")).items()
    windows = {values.parse_string(model): _select_keys(settings, (WINDOW_SETTING,)) for model, settings in by_model}
    nested = {
        "env": _select_keys(file_settings.get("env"), WINDOW_VARIABLES),
        "modelSettings": {model: window for model, window in windows.items() if window},
    }
    return _select_keys(file_settings, (WINDOW_SETTING, ENABLED_SETTING)) | {
        key: value for key, value in nested.items() if value
    }


def _select_keys(table: object, keys: tuple[str, ...]) -> values.JsonDict:
    selected: values.JsonDict = {}
    for key, value in values.parse_dict(table).items():
        if key in keys and isinstance(value, str):
            selected[key] = values.parse_string(value)[:MAX_VALUE_LENGTH]
        elif key in keys and (isinstance(value, bool) or values.parse_number(value) is not None):
            selected[key] = value
    return selected
