"""Coverage-guided fuzzing of one reader: pip install atheris; python -m tests.fuzz TARGET -max_total_time=300

TARGET is payload, plugin, feed, transcript, digest or context. Further arguments go to libFuzzer, which saves a
failing input in the working directory. Atheris 3.0 does not support Python 3.15, so this needs a release that does.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from zlib import crc32

import atheris

with atheris.instrument_imports(include=["ctxlens_tui"]):
    from ctxlens_tui.app.plugin.main import record_turn
    from ctxlens_tui.app.shim.main import PayloadInput
    from ctxlens_tui.feeds.pricing import PriceList
    from ctxlens_tui.feeds.readers.source import SessionSource
    from ctxlens_tui.feeds.storage import feed_format
    from ctxlens_tui.feeds.storage.paths import AppPaths
    from ctxlens_tui.feeds.transcript.context_table import parse_context_table, parse_window_notice
    from ctxlens_tui.feeds.values import parse_dict
    from tests.fuzz.seeds import CONTEXT_TABLE, write_seeds
    from tests.support.exercise import check_session_invariants, check_status_line_invariants
    from tests.support.mutation import mutate_documents
    from tests.support.payloads import build_turn_event
    from tests.support.sessions import open_source


class FuzzTargets:
    """Each `fuzz_TARGET` method passes the fuzzer's bytes to one reader. `seeds` has a valid input by TARGET."""

    def __init__(self, directory):
        self.app_paths = AppPaths(directory, directory)
        self.session_id, self.paths = write_seeds(self.app_paths)
        self.seeds = {kind: path.read_bytes() for kind, path in self.paths.items()}
        self.seeds["payload"] = json.dumps(json.loads(self.seeds["feed"].splitlines()[-1])["payload"]).encode()
        self.seeds["context"] = CONTEXT_TABLE.encode()
        self.seeds["plugin"] = json.dumps(build_turn_event()).encode()
        self.prices = PriceList(self.app_paths)

    def fuzz_payload(self, data):
        payload_input = PayloadInput(data)
        if not payload_input.error_message:
            record = feed_format.FeedRecord(1.0, feed_format.STATUS_KIND, {}, {}, payload_input.payload)
            line = feed_format.encode_record(record, payload_input.source)
            assert line.count(b"\n") == 1 and feed_format.decode_record(line)
            check_status_line_invariants([*self.seeds["feed"].splitlines()[:3], line], self.app_paths)

    def fuzz_plugin(self, data):
        """Fuzz the `usage` object of the plugin's `turn` hook, with and without an existing feed."""
        if usage := parse_dict(PayloadInput(data).payload.get("usage")):
            self._write_files(transcript=self.seeds["transcript"], feed=self._choose_seed("feed", data))
            record_turn(self.app_paths, build_turn_event() | {"session_id": self.session_id, "usage": usage})
            source = SessionSource.create_local(self.app_paths, self.session_id)
            check_session_invariants(open_source(self.app_paths, source, self.prices))

    def fuzz_feed(self, data):
        check_session_invariants(self._create_session(feed=data, transcript=self._choose_seed("transcript", data)))

    def fuzz_transcript(self, data):
        check_session_invariants(self._create_session(transcript=data, feed=self._choose_seed("feed", data)))

    def fuzz_digest(self, data):
        """Recompute the header's checksum first, because the reader would otherwise reject every mutation."""
        header, _, body = data.partition(b"\n")
        header = header.partition(b'"checksum":')[0] + b'"checksum":%d}' % crc32(body.strip())
        check_session_invariants(
            self._create_session(digest=header + b"\n" + body, feed=self._choose_seed("feed", data))
        )

    def fuzz_context(self, data):
        """Fuzz the parsers of the `/context` table and of the window notice."""
        text = data.decode(errors="replace")
        parse_window_notice(text)
        if counts := parse_context_table(text):
            session = self._create_session(transcript=self.seeds["transcript"])
            session.read_updates()
            session.files.transcript.apply_exact_count(counts)
            check_session_invariants(session)

    def _choose_seed(self, kind, data):
        """Return the seed of `kind` if the length of `data` is odd, otherwise no bytes, so that both cases occur."""
        return self.seeds[kind] if len(data) % 2 == 1 else b""

    def _write_files(self, **contents_by_kind):
        """Write the session's files, and delete each one whose content is missing or empty."""
        for kind, path in self.paths.items():
            if content := contents_by_kind.get(kind):
                path.write_bytes(content)
            else:
                path.unlink(missing_ok=True)

    def _create_session(self, **contents_by_kind):
        self._write_files(**contents_by_kind)
        feed_path = str(self.paths["feed"]) if contents_by_kind.get("feed") else None
        source = SessionSource(self.session_id, feed_path, str(self.paths["transcript"]))
        return open_source(self.app_paths, source, self.prices)


def mutate_input(data, max_size, seed):
    """Return a mutation of `data`, usually of its JSON values and lines, since byte mutations rarely parse."""
    rng = random.Random(seed)
    try:
        documents = [json.loads(line) for line in data.splitlines()]
    except ValueError, RecursionError:
        documents = []
    if not documents or rng.random() < 0.25:
        return atheris.Mutate(data, max_size)
    if rng.random() < 0.3:  # duplicate or move one line
        document = rng.choice(documents) if rng.random() < 0.5 else documents.pop(rng.randrange(len(documents)))
        documents.insert(rng.randint(0, len(documents)), document)
    documents = mutate_documents(documents, rng, rng.randint(1, 6))
    return "\n".join(json.dumps(document, separators=(",", ":")) for document in documents).encode()[:max_size]


def main(target_name, *libfuzzer_arguments):
    with tempfile.TemporaryDirectory() as directory:
        targets, corpus_directory = FuzzTargets(directory), Path(directory, "corpus")
        corpus_directory.mkdir()
        (corpus_directory / "seed").write_bytes(targets.seeds[target_name])
        arguments = [sys.argv[0], str(corpus_directory), "-max_len=100000", "-timeout=20", *libfuzzer_arguments]
        atheris.Setup(arguments, getattr(targets, f"fuzz_{target_name}"), custom_mutator=mutate_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
