"""Arrange a usage report's charges in a tree: by kind, then tool, then file or command, then session."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.cost.dimensions import LOADED_DIMENSIONS
from ctxlens_tui.feeds.cost.usage_report import (
    EXTERNAL_NAME,
    REMAINDER_NAME,
    Charge,
    SessionRow,
    UsageReport,
    format_dimension,
    list_unused_rows,
)
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.transcript.labels import AGENT_TOOLS, Kind

INITIAL_CHILD_COUNT = 8
MORE_KEY = "\0more"  # the last path component of the row that summarises the hidden children
EXTERNAL_KEY = "\0external"  # the path of the row of a quota's use elsewhere, which has no children
ABSOLUTE_PATH_PATTERN = re.compile(r"[/~]|.:")

type TreePath = tuple[str, ...]


class TreeGrouping(StrEnum):
    """The grouping at the top level of the tree."""

    KIND = "kind"
    PROJECT = "project"
    LOADED = "what is loaded"
    SESSION = "session"  # and then as by kind
    FILE_OR_COMMAND = "file or command"


PARTIAL_GROUPINGS = (TreeGrouping.LOADED, TreeGrouping.FILE_OR_COMMAND)  # their rows do not add up to the total


class UsageLeaf(Struct, gc=False):
    parent_path: TreePath  # the path of the node above the charge's session
    charge: Charge


class UsageNode(Struct, frozen=True, kw_only=True):
    """One row of the tree, with the totals of the charges under it."""

    path: TreePath
    label: str
    kind: str = ""  # of its most expensive charge
    cost: float
    session_count: int = 0
    call_count: int = 0
    hidden_count: int = 0  # the number of rows that this one sums, if its path ends with MORE_KEY
    is_expanded: bool = False
    unused: bool = False
    project: str = ""  # the label of the project, set only at the top level of the groupings by project and session
    session_row: SessionRow | None = None  # set only on a session's node, whose label is read when it is displayed
    leaf: UsageLeaf | None = None  # set only on a node with no children: its most expensive charge

    @property
    def is_kind(self) -> bool:
        return self.label == self.kind and not self.session_row


class UsageTree:
    """Groups charges on demand, when a node is first expanded."""

    def __init__(self, report: UsageReport, grouping: TreeGrouping) -> None:
        self.grouping = grouping
        get_path = PATH_GETTERS[grouping]
        # A request of another login's period, or one made at 100%, used none of the quota.
        charges = (charge for charge in report.charges if charge.cost or report.unit is Unit.USD)
        leaves = (UsageLeaf(get_path(charge), charge) for charge in charges)
        self._leaves: dict[TreePath, list[UsageLeaf]] = {(): [leaf for leaf in leaves if leaf.parent_path]}
        self._children: dict[TreePath, list[UsageNode]] = {}
        unused_rows = list_unused_rows(report) if grouping is TreeGrouping.LOADED else []
        self._external_cost = 0 if grouping in PARTIAL_GROUPINGS else report.external_cost
        self._unused_paths = {(f"{format_dimension(dimension)} {row.name}",) for dimension, row in unused_rows}

    def iter_rows(self, expanded_paths: frozenset[TreePath], parent_path: TreePath = ()) -> Iterator[UsageNode]:
        """Yield the visible nodes below `parent_path` depth first, descending into `expanded_paths`."""
        children = self._get_children(parent_path)
        more_path = (*parent_path, MORE_KEY)
        shows_all = not parent_path or more_path in expanded_paths or len(children) <= INITIAL_CHILD_COUNT + 1
        visible = children if shows_all else children[:INITIAL_CHILD_COUNT]
        for node in _label_sessions(visible):
            if node.path in expanded_paths and node.path != (EXTERNAL_KEY,) and not node.leaf:
                yield replace(node, is_expanded=True)
                yield from self.iter_rows(expanded_paths, node.path)
            else:
                yield node
        if not shows_all:
            yield _sum_hidden_rows(more_path, children[INITIAL_CHILD_COUNT:])

    def list_top_rows(self) -> list[UsageNode]:
        return list(self.iter_rows(frozenset()))

    def list_largest_rows(self, max_count: int) -> list[UsageNode]:
        """Return at most `max_count` top-level rows, without reading the labels of the other sessions."""
        return list(_label_sessions(limit_rows(self._get_children(()), max_count)))

    def _get_children(self, path: TreePath) -> list[UsageNode]:
        if path not in self._children:
            groups: dict[str, list[UsageLeaf]] = {}
            for leaf in self._leaves[path]:
                if len(leaf.parent_path) > len(path):
                    name = leaf.parent_path[len(path)]
                else:  # the NUL prefix keeps a session's key distinct from every group's name
                    name = f"\0{leaf.charge.session_row.session_id}"
                groups.setdefault(name, []).append(leaf)
            nodes = [self._build_node((*path, name), leaves) for name, leaves in groups.items()]
            if self._external_cost and not path:
                nodes.append(UsageNode(path=(EXTERNAL_KEY,), label=EXTERNAL_NAME, cost=self._external_cost))
            self._children[path] = sorted(nodes, key=lambda node: -node.cost)
        return self._children[path]

    def _build_node(self, path: TreePath, leaves: list[UsageLeaf]) -> UsageNode:
        self._leaves[path] = leaves
        most_expensive = max(leaves, key=lambda leaf: leaf.charge.cost)
        # An agent's call count is the number of its launches, not of the tool calls that it made.
        is_agent = self.grouping is TreeGrouping.LOADED and path[0].startswith(f"{format_dimension('agent')} ")
        counted_charges = (leaf.charge for leaf in leaves if not is_agent or leaf.charge.source.tool in AGENT_TOOLS)
        charge, is_leaf = most_expensive.charge, len(most_expensive.parent_path) < len(path)
        is_session = is_leaf
        if self.grouping is TreeGrouping.SESSION:  # the session is at the top, so it is not repeated at the bottom
            is_session, is_leaf = len(path) == 1, all(len(leaf.parent_path) <= len(path) for leaf in leaves)
        has_project = len(path) == 1 and self.grouping in (TreeGrouping.PROJECT, TreeGrouping.SESSION)
        return UsageNode(
            path=path,
            label=REMAINDER_NAME if path[-1].startswith("\0") else path[-1],
            kind=charge.source.kind,
            cost=sum([leaf.charge.cost for leaf in leaves]),
            session_count=len({leaf.charge.session_row for leaf in leaves}),
            call_count=sum([charge.call_count for charge in counted_charges]),
            unused=path in self._unused_paths,
            project=charge.project_label if has_project else "",
            session_row=charge.session_row if is_session else None,
            leaf=most_expensive if is_leaf else None,
        )


def limit_rows(rows: list[UsageNode], max_count: int) -> list[UsageNode]:
    """Return at most `max_count` rows with the same total as `rows`. The last sums those that do not fit."""
    if len(rows) <= max_count:
        return rows
    return [*rows[: max_count - 1], _sum_hidden_rows((MORE_KEY,), rows[max_count - 1 :])]


def _sum_hidden_rows(path: TreePath, rows: list[UsageNode]) -> UsageNode:
    row_count = sum(row.hidden_count or 1 for row in rows)
    return UsageNode(path=path, label=f"{row_count:,} more", cost=sum(row.cost for row in rows), hidden_count=row_count)


def _label_sessions(nodes: list[UsageNode]) -> Iterator[UsageNode]:
    """Yield `nodes`, with each session's label. Sessions with identical labels get their ids."""
    label_counts = Counter(node.session_row.get_label() for node in nodes if node.session_row)
    for node in nodes:
        if session_row := node.session_row:
            yield replace(node, label=session_row.get_label(with_id=label_counts[session_row.get_label()] > 1))
        else:
            yield node


def _get_kind_path(charge: Charge) -> TreePath:
    source = charge.source
    agent_type = source.agent if source.tool in AGENT_TOOLS or source.kind == Kind.CUSTOM_AGENTS else ""
    tool = source.tool.removeprefix(f"mcp__{source.server}__")
    detail = source.file or source.command or source.skill or agent_type
    return tuple(filter(None, (source.kind, source.server, tool, detail)))


def _get_project_path(charge: Charge) -> TreePath:
    return (charge.project_label,)


def _get_session_path(charge: Charge) -> TreePath:
    return (charge.session_row.session_id, *_get_kind_path(charge))


def _get_file_or_command_path(charge: Charge) -> TreePath:
    """A relative path gets its project's label, which distinguishes the same path in two projects."""
    file, command = charge.source.file, charge.source.command
    if file and charge.project_label and not ABSOLUTE_PATH_PATTERN.match(file):
        return (f"{charge.project_label}/{file}",)
    return (file or command,) if file or command else ()


def _get_loaded_path(charge: Charge) -> TreePath:
    """Return the path of the memory file or extension that `charge` belongs to, or () if there is none."""
    source = charge.source
    if source.kind == Kind.MEMORY_FILES and source.file:
        return (f"memory {source.file}",)
    for dimension in LOADED_DIMENSIONS:  # each is also the name of a CostSource field
        if name := getattr(source, dimension):
            return (f"{format_dimension(dimension)} {name}",)
    return ()


PATH_GETTERS: frozendict[TreeGrouping, Callable[[Charge], TreePath]] = frozendict(
    {
        TreeGrouping.KIND: _get_kind_path,
        TreeGrouping.PROJECT: _get_project_path,
        TreeGrouping.LOADED: _get_loaded_path,
        TreeGrouping.SESSION: _get_session_path,
        TreeGrouping.FILE_OR_COMMAND: _get_file_or_command_path,
    }
)
