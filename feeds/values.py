"""Parse JSON that has no guaranteed schema. A value of the wrong type is treated as missing."""

# `json` imports `re` and `enum`, which take longer than the rest of the shim, so use its C extension directly.
from _json import encode_basestring_ascii, make_scanner

JsonDict = dict[str, object]

MAX_NUMBER = 1e12
MAX_EPOCH_SECONDS = 2e10
MAX_TEXT_LENGTH = 4096


class _DecoderOptions:
    """The attributes of `json.JSONDecoder` that `make_scanner` reads."""

    strict = True
    parse_float = parse_constant = float
    parse_int = int

    def __getattr__(self, name: str) -> None:
        """Return None for every decoder hook, since the set of hooks depends on the Python version."""


quote_string = encode_basestring_ascii
_scan_json = make_scanner(_DecoderOptions())  # type: ignore[arg-type]


def parse_json(source: str) -> object:
    """Parse `source` as exactly one JSON value. Raise ValueError if it is invalid or nested too deeply."""
    source = source.strip("\ufeff \t\r\n")
    try:
        value, end = _scan_json(source, 0)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except StopIteration, SystemError, ValueError:  # SystemError: the scanner cannot find JSONDecodeError
        raise ValueError("not valid JSON") from None
    if end != len(source):
        raise ValueError("not valid JSON")
    return value


def parse_dict(value: object) -> JsonDict:
    """Return `value` if it is a dict, otherwise an empty dict."""
    return value if type(value) is dict else {}


def parse_string(value: object) -> str:
    """Return `value` truncated to MAX_TEXT_LENGTH and with lone surrogates replaced, or "" if it is not a string."""
    if type(value) is not str:
        return ""
    return value[:MAX_TEXT_LENGTH] if value.isascii() else value[:MAX_TEXT_LENGTH].encode(errors="replace").decode()


def parse_dicts(value: object) -> list[JsonDict]:
    """Return each element of the list `value` as a dict, or [] if `value` is not a list."""
    return list(map(parse_dict, value)) if isinstance(value, list) else []


def parse_strings(value: object) -> tuple[str, ...]:
    """Return the non-empty strings in the list `value`, or () if `value` is not a list."""
    return tuple(filter(None, map(parse_string, value))) if type(value) is list else ()


def parse_number(value: object) -> float | None:
    """Return `value` if it is a non-negative number below MAX_NUMBER, otherwise None."""
    if (type(value) is int or type(value) is float) and 0 <= value < MAX_NUMBER:
        return value
    return None


def parse_count(value: object) -> int | None:
    """Return `value` rounded to an integer if it is a non-negative number below MAX_NUMBER, otherwise None."""
    if (type(value) is int or type(value) is float) and 0 <= value < MAX_NUMBER:
        return round(value)
    return None


def parse_epoch(value: object) -> float | None:
    """Return `value` if it is a positive Unix time in seconds below MAX_EPOCH_SECONDS, otherwise None."""
    seconds = parse_number(value)
    return seconds if seconds and seconds < MAX_EPOCH_SECONDS else None
