"""Delete old session history. No other module deletes history, and Claude Code's own files are never modified."""

from msgspec import Struct

from ctxlens_tui.feeds.discovery.catalog import SessionFiles, list_sessions
from ctxlens_tui.feeds.discovery.origin import is_superseded, read_origin
from ctxlens_tui.feeds.readers.digest import read_digest
from ctxlens_tui.feeds.readers.source import SessionStatus, get_session_status
from ctxlens_tui.feeds.storage import files
from ctxlens_tui.feeds.storage.feed_format import NewerFormatError
from ctxlens_tui.feeds.storage.files import FileSignature, list_directory, list_jsonl_files, read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths, get_archived_session_id

MAX_WRITE_SECONDS = 60  # a temporary file that is newer may still be in use


class PruneCandidate(Struct):
    """Files that are deleted together, with their signatures at the time they were listed."""

    name: str
    modified_at: float
    files: dict[str, FileSignature]

    @property
    def size(self) -> int:
        return sum(signature.size for signature in self.files.values())


def find_prune_candidates(app_paths: AppPaths, min_age_seconds: float, now: float) -> list[PruneCandidate]:
    """Return the ended sessions and the orphaned caches that have been inactive for `min_age_seconds`."""
    archives, caches = _group_archived_digests(app_paths), _group_cache_files(app_paths)
    cutoff = now - min_age_seconds
    candidates = []
    for session in list_sessions(app_paths):
        # A digest is rewritten whenever its session is read, so its modification time does not indicate activity.
        transcript_at = session.transcript.modified_at if session.transcript else 0
        written_at = max(transcript_at, _read_last_payload_time(app_paths, session))
        if session.archive_path or written_at > cutoff or not (session.feed or session.digest):
            continue
        digests = [app_paths.get_digest_path(session.name), *archives.get(session.name, ())]
        active_at = max(written_at, *map(_read_last_request_time, digests))
        if active_at <= cutoff and _has_ended(app_paths, session, active_at, now):
            paths = [app_paths.get_feed_path(session.name), *digests, *caches.get(session.name, ())]
            candidates.append(PruneCandidate(session.name, active_at, _read_signatures(paths)))
    return candidates + _find_orphaned_caches(app_paths, now - max(min_age_seconds, MAX_WRITE_SECONDS))


def delete_prune_candidate(candidate: PruneCandidate) -> bool:
    """Delete the files of `candidate`. Return False and delete nothing if any has changed since it was listed."""
    if _read_signatures(list(candidate.files)) != candidate.files:
        return False
    for path in candidate.files:
        files.delete_file(path)
    return True


def _group_archived_digests(app_paths: AppPaths) -> dict[str, list[str]]:
    """Return the paths of archived digests by session id. They are deleted only together with their session."""
    paths_by_session: dict[str, list[str]] = {}
    for file in list_jsonl_files(app_paths.digests_directory):
        paths_by_session.setdefault(get_archived_session_id(file.name), []).append(file.path)
    return paths_by_session


def _group_cache_files(app_paths: AppPaths) -> dict[str, list[str]]:
    paths_by_session: dict[str, list[str]] = {}
    for entry in list_directory(app_paths.cache_directory):
        name = entry.name.rpartition(".")[0]
        paths_by_session.setdefault(get_archived_session_id(name) or name, []).append(entry.path)
    return paths_by_session


def _read_last_payload_time(app_paths: AppPaths, session: SessionFiles) -> float:
    """Return the time of the feed's last record, or 0 if there is no feed.

    Copying a feed changes its modification time, so that is used only for bare payloads, which have no timestamp.
    """
    if session.feed is None:
        return 0
    origin = read_origin(app_paths.get_feed_path(session.name))
    return origin.at if origin and origin.at else session.feed.modified_at


def _read_last_request_time(digest_path: str) -> float:
    """Return the time of the digest's last request, or its modification time if it is unreadable.

    A session can continue without a status line. Once its transcript is deleted, only the digest records that activity.
    """
    try:
        _, parsed = read_digest(digest_path)
    except OSError, ValueError, NewerFormatError:
        signature = read_signature(digest_path)
        return signature.modified_at if signature else 0
    return max((request.at or 0 for request in parsed.list_all_requests()), default=0)


def _has_ended(app_paths: AppPaths, session: SessionFiles, active_at: float, now: float) -> bool:
    origin = read_origin(app_paths.get_feed_path(session.name))
    status = get_session_status(now, active_at, origin.at if origin else None, origin.process_id if origin else "")
    return status == SessionStatus.ENDED or is_superseded(app_paths, session.create_source(app_paths))


def _find_orphaned_caches(app_paths: AppPaths, cutoff: float) -> list[PruneCandidate]:
    """Return the caches of external transcripts and the temporary files of killed writers, up to `cutoff`."""
    caches, digests = list_directory(app_paths.cache_directory), list_directory(app_paths.digests_directory)
    temporary_paths = [entry.path for entry in (*caches, *digests) if entry.name.endswith(".tmp")]
    external_caches = [entry.path for entry in caches if entry.name.startswith("opened-")]
    signatures = _read_signatures(temporary_paths + external_caches)
    expired = {path: signature for path, signature in signatures.items() if signature.modified_at <= cutoff}
    if not expired:
        return []
    return [PruneCandidate("leftover caches", max(signature.modified_at for signature in expired.values()), expired)]


def _read_signatures(paths: list[str]) -> dict[str, FileSignature]:
    """Return the signature of each of `paths` that exists."""
    return {path: signature for path in paths if (signature := read_signature(path))}
