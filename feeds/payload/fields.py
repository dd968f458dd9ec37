"""Parse the fields of `statusLine` and `subagentStatusLine` payloads, and model ids in every provider's format."""

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.storage.slots_record import SlotsRecord

MAX_SPEND_PERCENT = 10_000  # a spend quota can exceed 100%, but some clients put a Unix time in this field


class PayloadUsage(SlotsRecord):
    """The token counts of one request. `read` and `written` are cache reads and cache writes."""

    __slots__ = ("output", "read", "uncached", "written")

    def __init__(self, uncached: int, written: int, read: int, output: int) -> None:
        self.uncached, self.written, self.read, self.output = uncached, written, read, output

    @property
    def used(self) -> int:
        return self.uncached + self.written + self.read

    def is_same_request(self, other: PayloadUsage) -> bool:
        """Compare the input counts only, because the output count can increase while a response streams."""
        return (self.uncached, self.written, self.read) == (other.uncached, other.written, other.read)


class StatusPayload:
    """The fields of one `statusLine` payload."""

    __slots__ = ("context_window", "cost", "model", "process", "prompt_cache", "prompt_id", "usage", "version")

    def __init__(self, record: FeedRecord) -> None:
        payload = record.payload
        self.context_window = values.parse_dict(payload.get("context_window"))
        self.prompt_cache = values.parse_dict(payload.get("prompt_cache"))
        self.cost = values.parse_dict(payload.get("cost"))
        self.model = values.parse_string(values.parse_dict(payload.get("model")).get("id"))
        self.version = values.parse_string(payload.get("version"))
        self.prompt_id = values.parse_string(payload.get("prompt_id"))
        self.process = values.parse_string(record.env.get("CLAUDE_PID"))
        self.usage = _parse_usage(values.parse_dict(self.context_window.get("current_usage")))


class SubagentTask:
    """One subagent in a `subagentStatusLine` payload."""

    __slots__ = ("description", "id", "kind", "label", "model", "name", "samples", "status", "tokens", "window")

    def __init__(self, fields: values.JsonDict) -> None:
        self.id = values.parse_string(fields.get("id"))
        self.name = values.parse_string(fields.get("name"))
        self.kind = values.parse_string(fields.get("agentType"))
        self.status = values.parse_string(fields.get("status"))
        description, label = values.parse_string(fields.get("description")), values.parse_string(fields.get("label"))
        self.description, self.label = description or label, label or description
        self.model = values.parse_string(fields.get("model"))
        self.window = values.parse_count(fields.get("contextWindowSize"))
        self.tokens = values.parse_count(fields.get("tokenCount"))
        samples = fields.get("tokenSamples")
        counts = map(values.parse_count, samples) if isinstance(samples, list) else ()
        self.samples = tuple(count for count in counts if count is not None)


class PayloadQuota:
    """One of the account's quotas, from the payload's `rate_limits`."""

    __slots__ = ("limit_usd", "name", "period", "resets_at", "used_percentage", "used_usd")

    def __init__(self, name: str, used_percentage: float, fields: values.JsonDict) -> None:
        self.name, self.used_percentage = name, used_percentage
        self.resets_at = values.parse_epoch(fields.get("resets_at"))
        self.period = values.parse_string(fields.get("period")) or None
        self.used_usd = values.parse_number(fields.get("used_usd"))
        self.limit_usd = values.parse_number(fields.get("limit_usd"))


def _parse_usage(usage: values.JsonDict) -> PayloadUsage | None:
    """Parse `current_usage`. Return None if an input count is invalid, because a partial sum would be wrong."""
    uncached = values.parse_count(usage.get("input_tokens"))
    written, read = usage.get("cache_creation_input_tokens"), usage.get("cache_read_input_tokens")
    if written is None and read is None:  # a provider without a cache
        written = read = 0
    written, read = values.parse_count(written), values.parse_count(read)
    if uncached is None or written is None or read is None:
        return None
    return PayloadUsage(uncached, written, read, values.parse_count(usage.get("output_tokens")) or 0)


def parse_subagent_tasks(payload: values.JsonDict) -> list[SubagentTask]:
    """Return the subagents in `payload` that have an id."""
    tasks = map(SubagentTask, values.parse_dicts(payload.get("tasks")))
    return [task for task in tasks if task.id]


def parse_quotas(payload: values.JsonDict, now: float) -> list[PayloadQuota]:
    """Return the quotas in `payload` that have a plausible percentage and have not reset by `now`."""
    readings = []
    for name, fields in values.parse_dict(payload.get("rate_limits")).items():
        percent = values.parse_number(values.parse_dict(fields).get("used_percentage"))
        if percent is not None and percent <= (MAX_SPEND_PERCENT if name == "spend_limit" else 100):
            readings.append(PayloadQuota(values.parse_string(name), percent, values.parse_dict(fields)))
    return [reading for reading in readings if reading.resets_at is None or reading.resets_at > now]


FAMILIES = ("opus", "sonnet", "haiku", "fable", "mythos")
SHORT_WINDOW, LONG_WINDOW = 200_000, 1_000_000
_SEPARATORS = str.maketrans(dict.fromkeys("[]()@:./_ ", "-"))


def parse_model_family(model: str) -> str:
    """Return the member of FAMILIES that `model` contains, or ""."""
    return next((name for name in FAMILIES if name in model.lower()), "")


def parse_model_version(model: str) -> tuple[int, ...]:
    """Return the version, such as (4, 5) for `claude-sonnet-4-5-20250929` or `claude-4.5-sonnet`.

    Return () for an alias or another vendor's model.
    """
    parts = model.lower().translate(_SEPARATORS).split("-")
    start = next((index for index, part in enumerate(parts) if part == "claude" or part in FAMILIES), len(parts))
    numbers: list[int] = []
    for part in parts[start:]:
        if part.isascii() and part.isdigit() and len(part) <= 2:
            numbers.append(int(part))
        elif numbers:
            break
    return tuple(numbers[:1] if numbers[1:2] == [0] else numbers[:2])


def format_model_name(model: str) -> str:
    """Return a name such as `Sonnet 4.5`, or `model` itself if its family or version is unknown."""
    if parse_model_family(model) and parse_model_version(model):
        return f"{parse_model_family(model).title()} {'.'.join(map(str, parse_model_version(model)))}"
    return model


def get_canonical_model_id(model: str) -> str:
    """Return Anthropic's id for `model` without a date, or "" if its family or version is unknown."""
    family_name, version = parse_model_family(model), parse_model_version(model)
    if not (family_name and version):
        return ""
    numbers = "-".join(map(str, version))
    return f"claude-{numbers}-{family_name}" if version < (4,) else f"claude-{family_name}-{numbers}"


def is_same_model(first: str, second: str) -> bool:
    """Compare two ids, ignoring the date, provider and `[1m]`, which differ between a payload and a transcript."""
    return first == second or _normalize_id(format_model_name(first)) == _normalize_id(format_model_name(second))


def can_resolve_to(configured_model: str, response_model: str) -> bool:
    """Return whether `configured_model` can refer to `response_model`. An alias can refer to any model."""
    return not parse_model_version(configured_model) or is_same_model(configured_model, response_model)


def has_old_tokenizer(model: str) -> bool:
    return () < parse_model_version(model) < (4, 7)


def get_default_model_window(model: str) -> int | None:
    """Return the window size that Claude Code uses for `model` by default, or None if its version is unknown."""
    if "[1m]" in model.lower():
        return LONG_WINDOW
    if not parse_model_version(model):
        return None
    return SHORT_WINDOW if parse_model_version(model) < (4, 7) else LONG_WINDOW


def _normalize_id(model: str) -> str:
    return model.lower().removesuffix("[1m]")
