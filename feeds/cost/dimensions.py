"""Define the dimensions that usage can be grouped by, with their SQL, command-line names and labels."""

from collections.abc import Callable, Collection
from typing import NamedTuple

lazy from ctxlens_tui.feeds.payload.fields import format_model_name
lazy from ctxlens_tui.feeds.readers.environment import label_paths

# The SQL views that a dimension can group. index/grouping.py defines their columns.
SEGMENT_VIEW = "selected_segment"
CHARGE_VIEW = "selected_charge"
PRICE_PART_VIEW = "selected_price_part"

UNKNOWN_PROJECT = "(unknown)"
CHARGE_COLUMNS = ("sessions", "calls", "tokens")
LOADED_COLUMNS = (*CHARGE_COLUMNS, "unused")

_FILE_PATH_SQL = "iif(file = '' OR file GLOB '[/~]*' OR file GLOB '?:*', file, file_directory || file)"
_LAUNCHES_SQL = "iif(tool IN ('Agent', 'Task'), call_count, 0)"  # excludes the subagent's own tool calls


class Dimension(NamedTuple):
    """How to group one SQL view into report rows."""

    name_sql: str  # the expression for a row's name. Usage with an empty name is summed in a final remainder row
    view: str = SEGMENT_VIEW
    columns: tuple[str, ...] = ("sessions",)  # the fields of a row in JSON and CSV, after `name` and `usd`
    label_sql: str = ""  # the expression for a shorter name, if SQL can compute one
    format_labels: Callable[[Collection[str]], dict[str, str]] | None = None  # otherwise, maps names to labels
    calls_sql: str = "call_count"
    is_chronological: bool = False


def _format_model_labels(models: Collection[str]) -> dict[str, str]:
    return {model: format_model_name(model) for model in models}


def _format_project_labels(repositories: Collection[str]) -> dict[str, str]:
    """Wrap `label_paths`, so that building DIMENSIONS does not trigger its lazy import."""
    return label_paths(repositories)


DIMENSIONS = frozendict(
    day=Dimension("day", is_chronological=True),
    week=Dimension("date(day, '-6 days', 'weekday 1')", is_chronological=True),
    month=Dimension("substr(day, 1, 7)", is_chronological=True),
    project=Dimension(f"iif(repository = '', '{UNKNOWN_PROJECT}', repository)", format_labels=_format_project_labels),
    session=Dimension("session_id", columns=("project", "title")),
    model=Dimension("model", format_labels=_format_model_labels),
    price=Dimension("part", PRICE_PART_VIEW, ()),
    kind=Dimension("kind", CHARGE_VIEW, ()),
    tool=Dimension("tool", CHARGE_VIEW, CHARGE_COLUMNS),
    file=Dimension(_FILE_PATH_SQL, CHARGE_VIEW, CHARGE_COLUMNS, label_sql="file"),
    command=Dimension("command", CHARGE_VIEW, CHARGE_COLUMNS),
    server=Dimension("server", CHARGE_VIEW, LOADED_COLUMNS),
    skill=Dimension("skill", CHARGE_VIEW, LOADED_COLUMNS),
    agent=Dimension("agent", CHARGE_VIEW, LOADED_COLUMNS, calls_sql=_LAUNCHES_SQL),
)
# The dimensions of extensions, which are loaded into every request and have a cost even when unused.
LOADED_DIMENSIONS = tuple(name for name, dimension in DIMENSIONS.items() if "unused" in dimension.columns)
