"""Represent time periods, and parse them from dates and ages."""

import re
from datetime import datetime, timedelta
from math import inf

from msgspec import Struct

UNIT_SECONDS = frozendict(s=1, h=3600, d=86400, w=7 * 86400, y=365 * 86400)
_AGE_PATTERN = re.compile(
    r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|secs?|seconds?|h|hrs?|hours?|d|days?|w|wks?|weeks?|y|years?)( ago)?"
)
_DATE_PATTERN = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})(?:[-/.]([0-9]{1,2}))?|([0-9]{4})([0-9]{2})([0-9]{2})")
_DAY_OFFSETS = frozendict(today=0, yesterday=-1)


class Period(Struct, frozen=True):
    """A half-open interval of Unix timestamps: `since` is included and `until` is excluded."""

    since: float = -inf
    until: float = inf

    def __contains__(self, at: float) -> bool:
        return self.since <= at < self.until


ALL_TIME = Period()


def parse_age(text: str) -> float | None:
    """Return the seconds in an age such as `2d`, or None if invalid. `3m` is invalid: it could be minutes or months."""
    match = _AGE_PATTERN.fullmatch(text.strip().lower())
    return float(match[1]) * UNIT_SECONDS[match[2][0]] if match else None


def parse_period(text: str, now: float) -> Period | None:
    """Return the period that `text` specifies, or None if it is invalid.

    A date gives its whole local day or month. An age or a time gives a period with `since == until`.
    """
    text = text.strip().lower()
    if (age := parse_age(text)) is not None:
        return Period(max(0, now - age), max(0, now - age))
    try:
        return _parse_date(text, now)
    except ValueError, OverflowError, OSError:
        return None


def get_local_day(at: float, day_offset: int = 0) -> Period:
    """Return the local calendar day that is `day_offset` days after the one containing `at`."""
    start = datetime.fromtimestamp(at).replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(day_offset)
    return Period(start.timestamp(), (start + timedelta(1)).timestamp())


def _parse_date(text: str, now: float) -> Period:
    """Parse a day's name, a date or an ISO 8601 time. Raise ValueError, OverflowError or OSError if invalid."""
    if text in _DAY_OFFSETS:
        return get_local_day(now, _DAY_OFFSETS[text])
    if not (match := _DATE_PATTERN.fullmatch(text)):
        timestamp = datetime.fromisoformat(text.upper()).timestamp()
        return Period(timestamp, timestamp)
    year, month, *day = map(int, filter(None, match.groups()))
    if day:
        return get_local_day(datetime(year, month, day[0], 12).timestamp())
    return Period(datetime(year, month, 1).timestamp(), datetime(year + month // 12, month % 12 + 1, 1).timestamp())
