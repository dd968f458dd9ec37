"""The quota readings in one feed, without the repeats of an idle session."""

from msgspec import Struct

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.payload.fields import parse_quotas
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.transcript.records import NO_INDEX

ROUNDING_ERROR = 1e-6  # the client multiplies a fraction by 100, which can give 28.999999999999996


class Observation(Struct, array_like=True, frozen=True, gc=False):
    """A payload that carried a current reading."""

    at: float
    sample_index: int  # of the response that brought it, or NO_INDEX if that was a subagent's


class QuotaRun(Struct, array_like=True, gc=False):
    """Consecutive observations of the same whole percentage."""

    percent: int
    resets_at: float
    first: Observation
    last: Observation


class QuotaLog(Struct):
    runs: dict[str, list[QuotaRun]] = {}  # by the quota's name
    latest: dict[tuple[str, str, str], tuple[int, float]] = {}  # percent and reset time, by process, kind and name
    unmetered_response: Observation | None = None  # the last response that brought no reading

    def add_record(self, record: FeedRecord, sample_index: int) -> None:
        """Add the readings of `record`. `sample_index` is NO_INDEX unless it reports a new response.

        Without a response, a reading counts only if it has changed, as a process repeats its last one for ever.
        """
        if record.at is None:
            return
        observation, quotas = Observation(record.at, sample_index), parse_quotas(record.payload, record.at)
        if sample_index != NO_INDEX and not quotas:
            self.unmetered_response = observation
        for quota in quotas:
            if quota.resets_at:
                key = (values.parse_string(record.env.get("CLAUDE_PID")), record.kind, quota.name)
                reading = (int(quota.used_percentage + ROUNDING_ERROR), quota.resets_at)
                if sample_index != NO_INDEX or self.latest.get(key, reading) != reading:
                    self._add_observation(quota.name, reading, observation)
                self.latest[key] = reading

    def _add_observation(self, name: str, reading: tuple[int, float], observation: Observation) -> None:
        runs = self.runs.setdefault(name, [])
        if runs and (runs[-1].percent, runs[-1].resets_at) == reading:
            runs[-1].last = observation
        else:
            runs.append(QuotaRun(*reading, observation, observation))
