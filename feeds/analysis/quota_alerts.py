"""Decide when a login's quotas raise alerts. Each fires once a period, and never if it held at the first poll."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.storage.config import AlertSettings

THRESHOLD_PERCENTAGES = (80, 95)
RESET_ROUNDING_SECONDS = 1800  # reset times that round to the same multiple identify the same quota period


class QuotaAlert(Struct, frozen=True):
    quota: Quota
    threshold_percent: int | None = None  # None for a forecast

    @property
    def period_key(self) -> str:
        """Identifies the condition and its period in every process, including one that has not seen an early reset."""
        period_id = round((self.quota.resets_at or 0) / RESET_ROUNDING_SECONDS)
        return f"{self.quota.name} {period_id} {self.threshold_percent}"

    @property
    def key(self) -> str:
        """Like `period_key`, but an early reset starts a new period."""
        return f"{self.period_key} {self.quota.early_reset and self.quota.early_reset.at}"


class QuotaAlertMonitor:
    """Tracks the alert conditions of one login, which all its sessions share."""

    def __init__(self, settings: AlertSettings) -> None:
        self._is_enabled = settings.enabled and settings.rate_limits
        self._has_polled = False
        self._fired_keys: set[str] = set()
        self.active_keys: set[str] = set()  # keys of the alerts whose condition is still true

    def poll_alerts(self, quotas: tuple[Quota, ...]) -> list[QuotaAlert]:
        """Return the most severe alert that each of `quotas` newly triggers, and mark all of them as fired."""
        new_alerts = select_new_alerts(quotas, lambda alert: alert.key not in self._fired_keys)
        self.active_keys = {alert.key for quota in quotas for alert in _iter_active_alerts(quota)}
        self._fired_keys |= self.active_keys
        is_first_poll, self._has_polled = not self._has_polled, True
        return new_alerts if self._is_enabled and not is_first_poll else []


def select_new_alerts(quotas: tuple[Quota, ...], is_new: Callable[[QuotaAlert], bool]) -> list[QuotaAlert]:
    """Return the most severe new alert of each of `quotas`. `is_new` is called once for every active alert."""
    alerts = {quota.name: alert for quota in quotas for alert in _iter_active_alerts(quota) if is_new(alert)}
    return list(alerts.values())


def iter_reset_keys(quotas: tuple[Quota, ...]) -> Iterator[tuple[str, float]]:
    """Yield the `period_key` of each alert that an early reset of `quotas` lets fire again, with the reset's time."""
    for quota in quotas:
        if quota.early_reset:
            for percent in (None, *THRESHOLD_PERCENTAGES):
                yield QuotaAlert(quota, percent).period_key, quota.early_reset.at


def _iter_active_alerts(quota: Quota) -> Iterator[QuotaAlert]:
    """Yield the alerts whose condition `quota` meets, least severe first."""
    if quota.runs_out_at:
        yield QuotaAlert(quota)
    if quota.is_subscription:
        yield from (QuotaAlert(quota, percent) for percent in THRESHOLD_PERCENTAGES if quota.used_percentage >= percent)
