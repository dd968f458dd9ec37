"""Format a kind for display. The labels are defined in `analysis`, because the outline sorts and filters by them."""

from ctxlens_tui.feeds.analysis.kind_labels import KIND_LABELS


def format_kind(kind: str) -> str:
    return KIND_LABELS.get(kind, kind)
