"""A compaction's summary is priced at the model that preceded it."""

import pytest

from ctxlens_tui.feeds.session.inspection import inspect_compaction
from tests.support.sessions import load_session
from tests.support.traces import OUTPUT, READ
from tests.support.transcripts import Transcript


@pytest.mark.parametrize("next_model", ["claude-opus-5-6", "claude-haiku-4-5"])
def test_model_switch_does_not_change_the_summary_price(home, next_model):
    transcript = Transcript(home)
    transcript.add_turn(100_000)
    transcript.add_compaction(100_000)
    transcript.model = next_model
    transcript.add_turn(20_000)
    report = inspect_compaction(load_session(home, transcript.id), None).report
    expected = (100_000 * READ + report.summary_tokens * OUTPUT) / 1e6
    assert report.summary_cost == pytest.approx(expected, rel=0.01)
