"""Billed tokens, their list prices, and the formula that computes a cost from the two.

List prices come from the data bundled in genai-prices. It takes 100 ms and 20 MB to import, so its results are cached.
"""

import re
import time
from datetime import UTC, datetime
from enum import StrEnum
from importlib.util import find_spec
from typing import Protocol

from msgspec import Struct
lazy from genai_prices.data_snapshot import get_snapshot
lazy from genai_prices.types import ModelInfo, ModelPrice, TieredPrices

from ctxlens_tui.feeds.payload.fields import get_canonical_model_id, is_same_model
from ctxlens_tui.feeds.storage.cache import CacheFile
from ctxlens_tui.feeds.storage.files import read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.storage.typed_cache import TypedCache
from ctxlens_tui.feeds.transcript.records import Iteration, RequestRecord

REGIONAL_SURCHARGE = 1.1
WEB_SEARCH_USD = 0.01
PRICE_FIELDS = ("input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok", "output_mtok")
FAST_MODE_PARAMETERS = {"speed": "fast"}
FAST_MULTIPLIERS = frozendict({"claude-opus-4-6": 6})  # published by Anthropic, but missing from genai-prices
_BEDROCK_ID = re.compile(r"(?:^|/)(?:([a-z-]+)\.)?anthropic\.claude")


class Unit(StrEnum):
    """What a cost is measured in: dollars, or percent of a subscription's quota, by its name in a payload."""

    USD = "usd"
    FIVE_HOURS = "five_hour"
    WEEK = "seven_day"


class TokenUsage(Struct, array_like=True, gc=False):
    """Billed token counts. They are fractional for a share of a request, and can be negative for a difference."""

    uncached: float = 0
    cache_read: float = 0
    write_5m: float = 0
    write_1h: float = 0
    output: float = 0
    web_searches: float = 0

    @classmethod
    def build_write(cls, tokens: float, ttl: str, *, cache_read: float = 0) -> TokenUsage:
        """Return the usage of writing `tokens` to a cache with lifetime `ttl`."""
        return (
            cls(cache_read=cache_read, write_1h=tokens) if ttl == "1h" else cls(cache_read=cache_read, write_5m=tokens)
        )

    @classmethod
    def build_rewrite(cls, tokens: float, ttl: str) -> TokenUsage:
        """Return the extra usage of writing `tokens` to the cache instead of reading them from it."""
        return cls.build_write(tokens, ttl, cache_read=-tokens)

    @classmethod
    def build_summary(cls, window_tokens: int, cached_tokens: int, summary_tokens: int) -> TokenUsage:
        """Return the usage of a compaction's request, which reads the whole window and writes none of it."""
        return cls(max(0, window_tokens - cached_tokens), cached_tokens, output=summary_tokens)

    @property
    def written(self) -> float:
        return self.write_5m + self.write_1h

    def add(self, other: TokenUsage, factor: float = 1) -> None:
        """Add `other` times `factor`, in place."""
        self.uncached += other.uncached * factor
        self.cache_read += other.cache_read * factor
        self.write_5m += other.write_5m * factor
        self.write_1h += other.write_1h * factor
        self.output += other.output * factor
        self.web_searches += other.web_searches * factor


class Prices(Struct, array_like=True, frozen=True, gc=False):
    """The unit price of each TokenUsage field, for requests of more than `threshold_tokens` input tokens."""

    uncached: float = 0
    cache_read: float = 0
    write_5m: float = 0
    write_1h: float = 0
    output: float = 0
    web_searches: float = 0
    threshold_tokens: int = -1

    def scale_tokens(self, factor: float) -> Prices:
        """Return a copy with each per-token price multiplied by `factor`. The web search fee is unchanged."""
        per_token = (self.uncached, self.cache_read, self.write_5m, self.write_1h, self.output)
        uncached, cache_read, write_5m, write_1h, output = (price * factor for price in per_token)
        return Prices(uncached, cache_read, write_5m, write_1h, output, self.web_searches, self.threshold_tokens)


class BilledIteration(Struct, frozen=True, gc=False):
    """One iteration of a response. `prices` is None if its model or variant has no known price."""

    model: str
    usage: TokenUsage
    prices: Prices | None


class PriceSource(Protocol):
    def get_prices(self, model: str, used: int, *, fast: bool = False, at: float | None = None) -> Prices | None: ...


class NoPrices:
    """The price source of a preview, which must not wait for the price list to load."""

    def get_prices(self, model: str, used: int, *, fast: bool = False, at: float | None = None) -> None:
        return None


def compute_cost(usage: TokenUsage, prices: Prices) -> float:
    return (
        usage.uncached * prices.uncached
        + usage.cache_read * prices.cache_read
        + usage.write_5m * prices.write_5m
        + usage.write_1h * prices.write_1h
        + usage.output * prices.output
        + usage.web_searches * prices.web_searches
    )


def sum_iteration_costs(iterations: tuple[BilledIteration, ...]) -> float | None:
    """Return the cost of a response, or None if one of its `iterations` has no price."""
    usd = 0.0
    for iteration in iterations:
        if iteration.prices is None:
            return None
        usd += compute_cost(iteration.usage, iteration.prices)
    return usd


def list_billed_iterations(source: PriceSource, record: RequestRecord, ttl: str) -> tuple[BilledIteration, ...]:
    """Return the iterations of `record`, its response first. `ttl` applies to writes with no recorded TTL."""
    response = _build_billed_iteration(source, record, record, ttl)
    response.usage.web_searches = record.web_searches
    return (response, *[_build_billed_iteration(source, record, other, ttl) for other in record.extra_iterations])


def find_prices(source: PriceSource, record: RequestRecord, used: int, model: str = "") -> Prices | None:
    """Return the prices of `used` input tokens at the date, speed and region of `record`, on `model` or its own."""
    if record.unknown_variant:
        return None
    model = model or record.model
    prices = source.get_prices(model, used, fast=record.fast and model == record.model, at=record.at)
    return prices.scale_tokens(REGIONAL_SURCHARGE) if prices and record.regional else prices


def describe_unpriced(source: PriceSource, record: RequestRecord, iterations: tuple[BilledIteration, ...]) -> str:
    """Return the name of the model and variant for which `record` has no price."""
    model = next(iteration.model for iteration in iterations if iteration.prices is None)
    if record.unknown_variant:
        return f"{model} ({record.unknown_variant})"
    has_standard_price = record.fast and source.get_prices(model, record.used, at=record.at)
    return f"{model} (fast)" if has_standard_price else model


def _build_billed_iteration(
    source: PriceSource, record: RequestRecord, counts: RequestRecord | Iteration, ttl: str
) -> BilledIteration:
    write_1h = counts.written_1h
    if write_1h is None:
        write_1h = counts.written if ttl == "1h" else 0
    usage = TokenUsage(counts.uncached, counts.read, counts.written - write_1h, write_1h, counts.output)
    used = counts.uncached + counts.read + counts.written
    return BilledIteration(counts.model, usage, find_prices(source, record, used, counts.model))


class PricePeriod(Struct, array_like=True):
    """The prices of a model from the time `since`."""

    since: float
    tiers: list[Prices]  # by descending threshold; empty if the price is unknown


class PriceList:
    """A PriceSource that loads the prices of each model on first use, and caches them on disk."""

    def __init__(self, app_paths: AppPaths) -> None:
        self._cache = TypedCache(
            CacheFile(app_paths, "prices", "list", get_price_data_version()), dict[str, list[PricePeriod]]
        )
        self._periods_by_model = self._cache.load() or {}

    @property
    def has_cached_prices(self) -> bool:
        return bool(self._periods_by_model)

    def get_prices(self, model: str, used: int, *, fast: bool = False, at: float | None = None) -> Prices | None:
        """Return the prices of `used` input tokens at time `at` (default: now), or None if they are not known."""
        key, at = f"{model} fast" if fast else model, at or time.time()
        periods = self._periods_by_model.get(key)
        if periods is None:
            periods = self._load_and_cache_periods(key, model, fast)
        for period in periods:
            if at >= period.since:
                for prices in period.tiers:
                    if used > prices.threshold_tokens:
                        return prices
                break
        return None

    def _load_and_cache_periods(self, key: str, model: str, fast: bool) -> list[PricePeriod]:
        """Return the periods of `model`, and cache them under `key`.

        Other processes may be writing the cache, so it is reloaded before the lookup and again before the save.
        """
        self._periods_by_model |= self._cache.load() or {}
        if key not in self._periods_by_model:
            self._periods_by_model |= {key: _load_periods(model, fast)} | (self._cache.load() or {})
            self._cache.save(self._periods_by_model)
        return self._periods_by_model[key]


def get_price_data_version() -> str:
    """Return a string that changes whenever genai-prices is reinstalled, without importing it."""
    package = find_spec("genai_prices")
    return str(read_signature(package.origin if package else None))


def _load_periods(model: str, fast: bool) -> list[PricePeriod]:
    """Return the price periods of `model`, newest first. The list is empty for an unknown model or region."""
    info = _find_model("anthropic", model) if get_canonical_model_id(model) else None
    region_factor = _get_region_factor(model, info) if info else None
    if info is None or region_factor is None:
        return []
    load_tiers = _load_fast_tiers if fast or model.lower().endswith("-fast") else _load_standard_tiers
    return [
        PricePeriod(start.timestamp(), [tier.scale_tokens(region_factor) for tier in load_tiers(info, start)])
        for start in _list_period_starts(info)
    ]


def _find_model(provider_id: str, model: str, prefix: str = "") -> ModelInfo | None:
    """Return the provider's entry with the family and version of `model` whose id starts with `prefix`, or None.

    The lookup in genai-prices matches by id prefix, so it would mistake a newer model for an older one.
    """
    models = (info for provider in get_snapshot().providers if provider.id == provider_id for info in provider.models)
    return next((info for info in models if info.id.startswith(prefix) and is_same_model(info.id, model)), None)


def _list_period_starts(info: ModelInfo) -> list[datetime]:
    """Return the times at which the prices of `info` changed, newest first, followed by the Unix epoch."""
    conditional_prices = [*(info.prices if isinstance(info.prices, list) else ()), *(info.price_variants or ())]
    dates = filter(None, (getattr(price.constraint, "start_date", None) for price in conditional_prices))
    starts = {datetime(date.year, date.month, date.day, tzinfo=UTC) for date in dates}
    return sorted({datetime.fromtimestamp(0, UTC), *starts}, reverse=True)


def _get_region_factor(model: str, info: ModelInfo) -> float | None:
    """Return the ratio of a Bedrock region's price to Anthropic's: 1 for any other id, and None if it is unknown."""
    match = _BEDROCK_ID.search(model.lower())
    if match is None or match[1] == "global":
        return 1.0
    regional = None if match[1] == "us-gov" else _find_model("aws", model, "regional.")
    if regional is None:
        return None
    now = datetime.now(UTC)
    return _get_token_price(regional.get_prices(now).input_mtok) / _get_token_price(info.get_prices(now).input_mtok)


def _load_standard_tiers(info: ModelInfo, at: datetime) -> list[Prices]:
    return _convert_tiers(info.get_prices(at))


def _load_fast_tiers(info: ModelInfo, at: datetime) -> list[Prices]:
    """Return the fast-mode tiers, or [] if unknown. genai-prices returns the standard price if it has no fast one."""
    standard, fast = _load_standard_tiers(info, at), _convert_tiers(info.get_prices(at, FAST_MODE_PARAMETERS))
    if fast != standard:
        return fast
    return [tier.scale_tokens(FAST_MULTIPLIERS[info.id]) for tier in standard] if info.id in FAST_MULTIPLIERS else []


def _convert_tiers(model_price: ModelPrice) -> list[Prices]:
    """Return one Prices per tier of `model_price`, by descending threshold, or [] if a price is missing."""
    prices = [getattr(model_price, field, None) for field in PRICE_FIELDS]
    if None in prices:
        return []
    thresholds = {-1} | {tier.start for price in prices for tier in getattr(price, "tiers", ())}
    return [_convert_tier(prices, threshold) for threshold in sorted(thresholds, reverse=True)]


def _convert_tier(prices: list[object], threshold_tokens: int) -> Prices:
    uncached, cache_read, write_5m, write_1h, output = (_get_token_price(price, threshold_tokens) for price in prices)
    return Prices(uncached, cache_read, write_5m, write_1h, output, WEB_SEARCH_USD, threshold_tokens)


def _get_token_price(price: object, threshold_tokens: int = -1) -> float:
    """Convert `price` from dollars per million tokens to dollars per token, in the tier at `threshold_tokens`."""
    if isinstance(price, TieredPrices):
        price = next((tier.price for tier in reversed(price.tiers) if tier.start <= threshold_tokens), price.base)
    return float(str(price)) / 1e6
