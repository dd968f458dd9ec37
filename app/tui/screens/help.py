"""The help screen: every key, generated from the bindings, and a glossary of the displayed values."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from textual.binding import Binding, BindingType

from ctxlens_tui.app.tui.screens.base import TextScreen
from ctxlens_tui.app.tui.screens.browser import BrowserScreen
from ctxlens_tui.app.tui.screens.dashboard import DashboardScreen
from ctxlens_tui.app.tui.screens.limits import LimitsScreen
from ctxlens_tui.app.tui.screens.spend import SpendScreen
from ctxlens_tui.widgets.screen_bars import format_key
from ctxlens_tui.widgets.spans import Line, StyleRole, render_definition, render_heading, render_strong
from ctxlens_tui.widgets.tables.row_list import RowList

TERM_WIDTH = 9
SUBSCRIBER_KEYS = ("u", "l")
GLOSSARY = frozendict(
    {
        "≈": "An estimate.",
        "*": "Something is missing from a figure. The details view (5) says what.",
        "turn": "One prompt and the work that follows it. Each API call in it is a request.",
        "window": "The tokens in the context at the last request, out of the context window. The bar is stacked by "
        "kind, and adds up to the API's count.",
        "system prompt + tools": "The system prompt, tool definitions and memory files, when the transcript does not "
        "list them separately.",
        "system reminders": "Text that Claude Code adds to the conversation, such as hook output and to-do lists.",
        "unattributed": "Tokens that nothing in the transcript explains.",
        "auto-compact buffer": "The part of the window that is reserved for the response and the summary. It is "
        "hatched in the bar.",
        "headroom": "The turns left until auto-compact, at the recent growth per turn. The actual number is in the "
        "likely range about seven times in ten.",
        "until auto-compact": "Claude Code's own figure: the room left below the auto-compact limit. The window's "
        "percentage is of the whole window, so the two do not add up to 100%.",
        "chart": "The context at each request, by kind. ╌ is the auto-compact limit, ◆ a compaction and × a cache "
        "miss, and the fan is the likely range ahead. Click to go to a turn.",
        "cache": "The share of input tokens that were read from the prompt cache, and the time until it expires. "
        "An expired cache is cold.",
        "misses": "Requests that wrote cached tokens again, and their extra cost over a cache read, at list price. "
        '"likely" marks a cause that ctxlens inferred.',
        "next": "What each request costs to re-read the context from the cache, and what /compact and /clear cost. "
        '"saves after 17 requests" is when /compact has saved more than it cost.',
        "cache reads": "What re-reading an item from the cache has cost since it entered the context.",
        "share": "An item's part of the tokens in the context, or a subagent's part of the session's cost.",
        "5 hours": "Your five-hour limit, as any session last reported it. Below it, each session's share of what "
        "this machine has spent since the reset, which is not its share of the limit.",
        "week": "Your weekly limit. Once most of a limit is used, a line says when it runs out at the period's "
        "average pace, if that is before the reset.",
        "live": "Active in the last minute. Idle is inactive but running. Ended has exited or been cleared.",
        "state": "The browser (s) lists running sessions above past ones, most urgent first. Their states are needs "
        'permission, waiting, working and idle, and "for" is the time in that state.',
        "transcript only": "No status line ran in the session, so its window and auto-compact limit are assumed. "
        "The tokens are still the API's count.",
    }
)
SUBSCRIBER_GLOSSARY = GLOSSARY | {
    "misses": "Requests that wrote cached tokens again, and their extra cost over a cache read. "
    '"likely" marks a cause that ctxlens inferred.',
    "5 hours": "Your five-hour limit, as any session last reported it. Below it, what each session has used of it. "
    "External is usage on another machine or claude.ai.",
    "cache reads": GLOSSARY["cache reads"] + " It is blank below 0.05% of the limit.",
    "of 5h": "A cost in percent of the five-hour limit, measured from the usage that Claude Code reports. A session's "
    "total is in percent of the week. Until enough usage has been recorded, costs are in dollars.",
}


class HelpScreen(TextScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,f1,q", "dismiss", "back", key_display="Esc")]

    def render_title(self, width: int) -> Line:
        return [render_strong("Keys and figures")]

    def render_body(self, width: int) -> list[Line]:
        sections: dict[str, Mapping[str, str]] = {
            "anywhere": self._describe_bindings(type(self.app).BINDINGS),
            "in a session": self._describe_bindings(DashboardScreen.BINDINGS),
            "in a list": self._describe_bindings(RowList.BINDINGS),
            "in the session browser": self._describe_bindings(BrowserScreen.BINDINGS),
            "in spend": self._describe_bindings(SpendScreen.BINDINGS),
            **({"in the limits": self._describe_bindings(LimitsScreen.BINDINGS)} if self.app.is_subscriber else {}),
            "figures": SUBSCRIBER_GLOSSARY if self.app.is_subscriber else GLOSSARY,
        }
        lines: list[Line] = []
        for title, definitions in sections.items():
            lines += [[], render_heading(title, (), width)]
            for term, definition in definitions.items():
                if self.app.is_subscriber or term not in SUBSCRIBER_KEYS:
                    lines += _render_entry(term, definition, width)
        return lines

    def _describe_bindings(self, bindings: Iterable[BindingType]) -> dict[str, str]:
        """Return the tooltips of `bindings` by key: the digit keys in ascending order, then the rest in their order."""
        described = [binding for binding in bindings if isinstance(binding, Binding) and binding.tooltip]
        described.sort(key=lambda binding: (0, binding.key) if binding.key.isdigit() else (1, ""))
        return {format_key(binding, self.app.BACK_KEY_NAME): binding.tooltip for binding in described}


def _render_entry(term: str, definition: str, width: int) -> list[Line]:
    """Return `term` beside `definition`, or above it if `term` does not fit in TERM_WIDTH."""
    if len(term) < TERM_WIDTH:
        return render_definition(term, definition, width, TERM_WIDTH, StyleRole.STRONG)
    return [[render_strong(term)], *render_definition("", definition, width, TERM_WIDTH)]
