"""Locate transcripts in Claude Code's profiles.

A profile is a configuration directory, with its own login, settings and transcripts.
"""

import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from glob import glob
from zlib import crc32

from ctxlens_tui.feeds.storage.files import (
    FileSignature,
    list_directory,
    open_regular_file,
    read_signature,
    read_small_file,
    replace_file,
)
from ctxlens_tui.feeds.storage.paths import AppPaths, sanitize_local_path

DESKTOP_PATTERNS = ("*/*/local_*/.claude", "*/*/*/local_*/.claude")  # the desktop app has one profile per task
TRANSCRIPT_SUFFIX, METADATA_SUFFIX = ".jsonl", ".meta.json"
_TIMESTAMP_PATTERN = re.compile(rb'"timestamp": ?"([^"]{10,40})"')


def list_profiles(app_paths: AppPaths) -> list[str]:
    """Return the current profile, then the saved profiles, then the desktop app's, with symbolic links resolved."""
    desktop_profiles = (
        os.path.join(app_paths.desktop_directory, match)
        for pattern in (DESKTOP_PATTERNS if os.path.isdir(app_paths.desktop_directory) else ())
        for match in sorted(glob(pattern, root_dir=app_paths.desktop_directory))
    )
    return list(
        dict.fromkeys(
            map(os.path.realpath, (app_paths.claude_directory, *_read_saved_profiles(app_paths), *desktop_profiles))
        )
    )


def save_profiles(app_paths: AppPaths, profiles: Iterable[str]) -> bool:
    """Save `profiles` for later commands, and return whether any was new. One file per profile avoids locking."""
    saved, has_new = set(_read_saved_profiles(app_paths)), False
    for profile in set(profiles) - saved:
        if profile and os.path.isdir(os.path.join(profile, "projects")) and not is_desktop_profile(app_paths, profile):
            with suppress(OSError):
                app_paths.create_directory(app_paths.profiles_directory)
                replace_file(
                    os.path.join(app_paths.profiles_directory, f"{crc32(os.fsencode(profile)):08x}"),
                    os.fsencode(profile),
                )
                has_new = True
    return has_new


def get_profile(transcript_path: str) -> str:
    """Return the profile of a transcript at `PROFILE/projects/PROJECT/ID.jsonl`, or "" for any other path."""
    projects = os.path.dirname(os.path.dirname(sanitize_local_path(transcript_path)))
    return os.path.realpath(os.path.dirname(projects)) if os.path.basename(projects) == "projects" else ""


def encode_project_directory(directory: str) -> str:
    """Return the name that Claude Code gives the transcript directory of the project at `directory`."""
    return re.sub(r"[^A-Za-z0-9]", "-", directory)


def is_desktop_profile(app_paths: AppPaths, profile: str) -> bool:
    return bool(app_paths.desktop_directory) and profile.startswith(
        os.path.join(os.path.realpath(app_paths.desktop_directory), "")
    )


def is_profile_transcript(path: str, profiles: Iterable[str]) -> bool:
    """Return whether `path` is in a project directory of one of `profiles`."""
    projects = os.path.dirname(os.path.dirname(os.path.realpath(path)))
    return any(projects == os.path.realpath(os.path.join(profile, "projects")) for profile in profiles)


def _read_saved_profiles(app_paths: AppPaths) -> list[str]:
    profiles = []
    for entry in list_directory(app_paths.profiles_directory):
        with suppress(OSError):
            if not entry.name.endswith(".tmp"):
                profiles.append(sanitize_local_path(os.fsdecode(read_small_file(entry.path))))
    return sorted(filter(os.path.isabs, profiles))


def choose_transcript(paths: Iterable[str]) -> str:
    """Return the existing file with the latest response, the first of `paths` on a tie, or "" if none exists.

    Claude Code can leave a stub or a stale copy with the same session id. Modification times are ignored, because
    writing a title or copying a file changes them.
    """
    existing = [path for path in dict.fromkeys(paths) if read_signature(path)]
    if len(existing) > 1:
        return max(existing, key=_read_last_response_time)
    return existing[0] if existing else ""


def _read_last_response_time(path: str) -> bytes:
    """Return the ISO 8601 timestamp of the last row with token usage, or b"" if there is none."""
    try:
        with open_regular_file(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            position = content.rfind(b'"output_tokens"')
            if position < 0:
                return b""
            start, end = content.rfind(b"\n", 0, position) + 1, content.find(b"\n", position)
            timestamps = _TIMESTAMP_PATTERN.findall(content[start : end if end >= 0 else len(content)])
    except OSError, ValueError:
        return b""
    return max(timestamps, default=b"0")


def get_subagent_directory(transcript_path: str) -> str:
    return os.path.join(os.path.splitext(transcript_path)[0], "subagents")


def scan_subagent_files(directory: str) -> dict[str, FileSignature]:
    """Return the signature of each subagent transcript and metadata file, keyed by its path relative to `directory`.

    The search is recursive, because a workflow's subagents are in subdirectories.
    """
    signatures = {}
    for parent, _, names in sorted(os.walk(directory)):
        for name in sorted(names):
            path = os.path.join(parent, name)
            if (
                name.startswith("agent-")
                and name.endswith((TRANSCRIPT_SUFFIX, METADATA_SUFFIX))
                and (signature := read_signature(path))
            ):
                signatures[path[len(directory) + 1 :]] = signature
    return signatures
