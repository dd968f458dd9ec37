"""The panel of the subscription's quotas, with one usage bar for each, and their summary for a title bar."""

from heapq import nlargest
from itertools import product

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.quota_alerts import THRESHOLD_PERCENTAGES
from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.messages import usage
from ctxlens_tui.feeds.messages.quotas import (
    format_quota,
    format_quota_label,
    format_quota_summary,
    format_quota_warning,
)
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.widgets.layout import (
    BLANK_ROW,
    Block,
    Panel,
    Priority,
    QuotaShares,
    SessionShare,
    ViewModel,
    accumulate_blocks,
)
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    align_left,
    measure_width,
    render_bar,
    render_justified,
    render_muted,
    render_strong,
    select_fitting,
    truncate_end,
)

NAME_WIDTH = 8
USAGE_TEXT_WIDTH = 36
MIN_BAR_WIDTH = 6
MAX_LISTED_SESSIONS = 4
MAX_SESSION_NAME_WIDTH = 18


class QuotaPanel(Panel[ViewModel]):
    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        """Return a one-line summary, then all the bars at once, then their details. No variant omits a quota."""
        quotas = () if view_model.snapshot.is_final else view_model.snapshot.quotas
        if not quotas:
            return []
        blocks = [Block(Priority.LOW, BLANK_ROW.lines)]
        for quota in quotas:
            blocks.append(Block(Priority.REQUIRED, [render_quota_bar(quota, view_model.now, width)]))
            blocks.append(Block(Priority.HIGH, render_quota_warning(quota, view_model.now, width)))
            if quota.name == "five_hour" and view_model.snapshot.cursor_index is None:
                blocks.append(Block(Priority.NORMAL, _render_session_shares(view_model, width)))
        bars, *detailed_variants = accumulate_blocks(*blocks)[len(quotas) - 1 :]
        bar_priority = Priority.HIGH if any(map(needs_warning, quotas)) else Priority.NORMAL
        summary = select_fitting(format_quota_summary(quotas), width)
        summary_variants = [Block(Priority.REQUIRED, [[Span(summary, _get_role(quotas))]])] if summary else []
        return [*summary_variants, Block(bar_priority, bars.lines), *detailed_variants]


def render_title_with_quotas(variants: list[tuple[str, str]], quotas: tuple[Quota, ...], width: int) -> Line:
    """Return a title bar that ends with a summary of `quotas`, unless that would cut the title.

    `variants` are pairs of a title and a status, longest first. The first that leaves room for every quota is used.
    """
    summaries = format_quota_summary(quotas)
    for (title, status), summary in (*product(variants, summaries[:-1]), *product(variants, summaries[-1:])):
        prefix = f"{status} · " if status else ""
        if measure_width([Span(f"{title} {prefix}{summary}")]) <= width:
            start = render_strong(align_left(title, width - len(prefix + summary)))
            return [start, render_muted(prefix), Span(summary, _get_role(quotas))]
    title, status = variants[0]
    return render_justified(render_strong(title), render_muted(status), width)


def _render_session_shares(view_model: ViewModel, width: int) -> list[Line]:
    """Return a line on what used the five-hour period, or no lines if only the open session did."""
    snapshot, shares = view_model.snapshot, view_model.quota_shares
    session_id = snapshot.parent_id or snapshot.session_id
    if snapshot.unit is Unit.FIVE_HOURS:
        variants = _format_percent_shares(shares, session_id)
    else:
        variants = _format_dollar_shares(shares.sessions, session_id)
    return [[render_muted(" " * NAME_WIDTH + select_fitting(variants, width - NAME_WIDTH))]] if variants else []


def _format_percent_shares(shares: QuotaShares, session_id: str) -> list[str]:
    """Format each session's percent of five hours. Shorter variants omit the smallest of the other sessions."""
    percents = {share: share.percent for share in shares.sessions if share.percent}
    own = [share for share in percents if share.session_id == session_id]
    others = [share for share in percents if share.session_id != session_id]
    external = [f"external {format_cost(shares.external_percent, Unit.FIVE_HOURS)}"] if shares.external_percent else []
    if not (others or external):
        return []
    variants = []
    for count in range(min(len(others), MAX_LISTED_SESSIONS - len(own)), -1, -1):
        parts = [
            f"{_format_session_name(share, session_id)} {format_cost(share.percent, Unit.FIVE_HOURS)}"
            for share in (*own, *others[:count])
        ]
        if omitted := others[count:]:
            omitted_percent = format_cost(sum(percents[share] for share in omitted), Unit.FIVE_HOURS)
            parts.append(f"{text.format_count(len(omitted), 'other')} {omitted_percent}")
        variants.append(", ".join([*parts, *external]))
    return variants


def _format_dollar_shares(sessions: tuple[SessionShare, ...], session_id: str) -> list[str]:
    """Format each session's share of this machine's dollars, which is not its share of the quota."""
    if all(share.session_id == session_id for share in sessions):
        return []
    total_usd = sum(share.usd for share in sessions)
    names = [
        f"{_format_session_name(share, session_id)} {usage.format_share(share.usd, total_usd)}"
        for share in nlargest(MAX_LISTED_SESSIONS, sessions, lambda share: share.usd)
    ]
    return [
        f"of {text.format_dollars(total_usd)} here: {', '.join(names[:count])}" for count in range(len(names), 0, -1)
    ]


def _format_session_name(share: SessionShare, current_session_id: str) -> str:
    return (
        "this session" if share.session_id == current_session_id else truncate_end(share.name, MAX_SESSION_NAME_WIDTH)
    )


def needs_warning(quota: Quota) -> bool:
    return bool(quota.runs_out_at) or quota.used_percentage >= min(THRESHOLD_PERCENTAGES)


def _get_role(quotas: tuple[Quota, ...]) -> StyleRole:
    return StyleRole.WARNING if any(map(needs_warning, quotas)) else StyleRole.MUTED


def render_quota_bar(quota: Quota, now: float, width: int) -> Line:
    bar_width = max(MIN_BAR_WIDTH, width - NAME_WIDTH - USAGE_TEXT_WIDTH)
    role = _get_role((quota,))
    return [
        render_muted(align_left(format_quota_label(quota), NAME_WIDTH)),
        *render_bar(quota.used_percentage, 100, bar_width, role, show_track=True),
        Span(" " + select_fitting(format_quota(quota, now), width - NAME_WIDTH - bar_width - 1), role),
    ]


def render_quota_warning(quota: Quota, now: float, width: int) -> list[Line]:
    warning = select_fitting(format_quota_warning(quota, now), width - NAME_WIDTH)
    return [[Span(" " * NAME_WIDTH + warning, StyleRole.WARNING)]] if warning else []
