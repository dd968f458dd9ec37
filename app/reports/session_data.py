"""One session as JSON, and its requests as CSV."""

from ctxlens_tui.app.reports.formats import (
    JsonObject,
    format_csv,
    format_iso_time,
    format_json,
)
from ctxlens_tui.feeds.analysis.snapshot import CacheState, Headroom, Limit, Quota, Snapshot, Subagent, Turn, WindowItem
from ctxlens_tui.feeds.messages import notes
from ctxlens_tui.feeds.payload.counters import get_miss_advice
from ctxlens_tui.feeds.simulation.overhead import ActionCosts
from ctxlens_tui.feeds.timeline.requests import CacheMiss, Request, TimelineCompaction

JSON_FORMAT_VERSION = 1
CSV_HEADERS = (
    *("request", "time", "turn", "model", "used", "uncached", "cache_written", "cache_read", "output", "ttl", "usd"),
    *("compaction", "miss_causes", "miss_tokens", "miss_usd", "miss_detail"),
)


def format_session_json(snapshot: Snapshot) -> str:
    growth = snapshot.growth
    return format_json(
        {
            "format": JSON_FORMAT_VERSION,
            "session_id": snapshot.session_id,
            "name": snapshot.name or None,
            "project": snapshot.project or None,
            "model": snapshot.model or None,
            "version": snapshot.version or None,
            "status": snapshot.status,
            "cost_usd": snapshot.cost,
            "cost_estimated": snapshot.cost_estimated,
            "used": snapshot.used,
            "percent": snapshot.percent,
            **_serialize_limit(snapshot.limit),
            "growth": {"last": growth.last, "average": growth.average, "over": growth.turn_count},
            "headroom": _serialize_headroom(snapshot.headroom),
            **_serialize_contents(snapshot),
            "turns": [_serialize_turn(turn) for turn in snapshot.turns],
            "compactions": [_serialize_compaction(compaction) for compaction in snapshot.compactions],
            "cache": _serialize_cache(snapshot.cache),
            "next": _serialize_next_costs(snapshot.action_costs),
            "subagents": [_serialize_subagent(subagent) for subagent in snapshot.subagents],
            "rate_limits": {quota.name: _serialize_quota(quota) for quota in snapshot.quotas},
            "notes": [notes.format_note(note) for note in snapshot.notes],
        }
    )


def _serialize_limit(limit: Limit | None) -> JsonObject:
    return {
        "window": limit and limit.window,
        "model_window": limit and limit.model_window,
        "limit": {
            "tokens": limit and limit.tokens,
            "source": limit and limit.source,
            "compacts": limit and limit.compacts,
            "estimated": limit and limit.is_approximate,
        },
    }


def _serialize_headroom(headroom: Headroom) -> JsonObject:
    return {
        "tokens": headroom.tokens,
        "turns": headroom.turns,
        "turns_low": headroom.turns_low,
        "turns_high": headroom.turns_high,
        "may_compact_next": headroom.may_compact_next,
    }


def _serialize_contents(snapshot: Snapshot) -> JsonObject:
    return {
        "counted": snapshot.count_source,
        "categories": {category.name: category.tokens for category in snapshot.categories},
        "kinds": {share.kind: share.tokens for share in sorted(snapshot.kinds, key=lambda share: -share.tokens)},
        "items": [_serialize_item(item) for item in snapshot.items or ()],
        "findings": [
            {"tokens": finding.tokens, "detail": notes.format_finding(finding)} for finding in snapshot.findings
        ],
    }


def _serialize_item(item: WindowItem) -> JsonObject:
    fields: JsonObject = {
        "category": item.category,
        "group": item.group or None,
        "label": item.label,
        "tokens": item.tokens,
        "turn": item.turn,
        "carried_usd": item.carried_cost and round(item.carried_cost, 6),
    }
    if item.tool_use_id:
        fields["tool_use_id"] = item.tool_use_id
    return fields


def _serialize_turn(turn: Turn) -> JsonObject:
    return {
        "number": turn.number,
        "at": turn.at,
        "used": turn.used,
        "growth": turn.growth,
        "requests": turn.requests,
        "usd": turn.cost,
    }


def _serialize_compaction(compaction: TimelineCompaction) -> JsonObject:
    return {
        "at": compaction.at,
        "trigger": compaction.trigger,
        "before": compaction.tokens_before,
        "after": compaction.tokens_after,
        "idle": compaction.idle,
    }


def _serialize_cache(cache: CacheState) -> JsonObject:
    return {
        "hit_ratio": cache.hit_ratio,
        "recent_hit_ratio": cache.recent_hit_ratio,
        "requests": cache.requests,
        "ttl": cache.ttl or None,
        "expires_at": cache.expires_at,
        "cold_usd": cache.cold_cost,
        "misses": [_serialize_miss(miss) for miss in cache.misses],
        "by_cause": [
            {"causes": total.causes, "misses": total.misses, "tokens": total.tokens, "usd": total.cost}
            for total in cache.by_cause
        ],
        "ttl_changes": [
            {"request": change.request_index + 1, "from": change.old, "to": change.new} for change in cache.ttl_changes
        ],
    }


def _serialize_miss(miss: CacheMiss) -> JsonObject:
    return {
        "request": miss.request_index + 1,
        "at": miss.at,
        "causes": miss.causes,
        "tokens": miss.tokens,
        "usd": miss.cost,
        "detail": notes.format_miss_details(miss),
        "source": miss.cause_source,
        "diagnosis": miss.diagnosis or None,
        "advice": get_miss_advice(miss.causes) or None,
    }


def _serialize_next_costs(costs: ActionCosts | None) -> JsonObject:
    restart_costs = costs and costs.restarts
    return {
        "request_usd": costs and costs.request_cost,
        "compact_usd": restart_costs and restart_costs.typical.cost,
        "pays_back_requests": restart_costs and restart_costs.typical.payback_requests,
        "clear_usd": restart_costs and restart_costs.clear_cost,
        "compact_usd_high": restart_costs and restart_costs.high.cost,
        "pays_back_requests_high": restart_costs and restart_costs.high.payback_requests,
    }


def _serialize_subagent(subagent: Subagent) -> JsonObject:
    return {
        "id": subagent.id,
        "type": subagent.kind,
        "task": subagent.task,
        "status": subagent.status,
        "model": subagent.model,
        "tokens": subagent.tokens,
        "window": subagent.window,
        "usd": subagent.cost,
    }


def _serialize_quota(quota: Quota) -> JsonObject:
    return {
        "used_percentage": quota.used_percentage,
        "resets_at": quota.resets_at,
        "read_at": quota.read_at,
        "runs_out_at": quota.runs_out_at,
        "period": quota.period,
        "used_usd": quota.used_usd,
        "limit_usd": quota.limit_usd,
    }


def format_session_csv(snapshot: Snapshot) -> str:
    """Return CSV with one row for each request of `snapshot`."""
    rows = (_build_csv_row(number, request) for number, request in enumerate(snapshot.requests, 1))
    return format_csv(CSV_HEADERS, rows)


def _build_csv_row(request_number: int, request: Request) -> tuple[object, ...]:
    return (
        request_number,
        format_iso_time(request.at),
        request.billed_turn.number or None,
        request.model,
        request.used,
        request.record.uncached,
        request.record.written,
        request.record.read,
        request.record.output,
        request.ttl,
        request.cost,
        " ".join(compaction.trigger or "unknown" for compaction in request.compactions),
        *_build_miss_cells(request.misses),
    )


def _build_miss_cells(misses: tuple[CacheMiss, ...]) -> tuple[object, ...]:
    """Return the four `miss_` cells of a CSV row, which aggregate all of the request's `misses`."""
    if not misses:
        return "", None, None, ""
    costs = [miss.cost for miss in misses if miss.cost is not None]
    return (
        " ".join(cause for miss in misses for cause in miss.causes),
        sum(miss.tokens or 0 for miss in misses),
        sum(costs) if costs else None,
        "; ".join(map(notes.format_miss_details, misses)),
    )
