"""Labels tool calls and classifies items by kind.

Labels are stored, so they contain only tool, skill and agent names, file paths and a shell command's program. If the
program is ambiguous, it is omitted.
"""

import posixpath
import re
from enum import StrEnum
from sys import intern

import msgspec

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.transcript import schema
from ctxlens_tui.feeds.transcript.records import CALL, IMAGE, PROMPT, REMINDER, REPLY, RESULT, Item, ItemType
lazy from ctxlens_tui.feeds.transcript.masking import mask_urls

# A token that ends at the same index in sh and PowerShell: no substitution, and no escaped quote or space.
_VARIABLE = r"\$[A-Za-z_]"
_HARMLESS_ESCAPE = r"\\[\w.]"
_QUOTED = rf""""(?:[^"$`\\“”„]|{_VARIABLE}|{_HARMLESS_ESCAPE})*+"|'[^'‘’‚‛]*'"""
_SHELL_TOKEN = rf"(?:{_QUOTED}|[\w./~@%+,:=-]|{_VARIABLE}|{_HARMLESS_ESCAPE})++"
_PREAMBLE = rf"(?:cd[ \t]+{_SHELL_TOKEN}[ \t]*(?:&&|;|\n)[ \t\n]*|[A-Za-z_][A-Za-z0-9_]*={_SHELL_TOKEN}[ \t]+)*+"
_PROGRAM = re.compile(rf"[ \t\n]*{_PREAMBLE}(?:[\w.~/-]*/)?([A-Za-z][\w.+-]{{0,29}})(?:[ \t\n;|&]|\Z)")
_CAT = re.compile(r"""\s*cat[ \t]+(?:-n[ \t]+)?(?:"([^"$`]+)"|'([^']+)'|([\w./~@+][\w./~@+-]*))\s*""")

KNOWN_PROGRAMS = frozenset(
    """
    awk aws az bash black brew bun bundle cargo cat cd chmod clang cmake composer cp curl cut date deno diff docker
    dotnet du echo env eslint export find for gcc gcloud gh git go gofmt golangci-lint gradle gradlew grep head helm if
    java jest jq kill kubectl ln ls make mise mkdir mv mvn mypy mysql nix node npm npx open perl php pip pip3 pnpm
    poetry prettier printf ps psql pwd pwsh pytest python python3 rails rake rg rm rsync ruby ruff rustc scp sed sh
    sleep sort sqlite3 ssh sudo swift tail tar terraform test timeout tmux touch tree tsc uv vitest wc wget which while
    xargs xcodebuild yarn
    """.split()  # noqa: SIM905
)

# A subcommand is an argument, so it is stored only if it is listed here under its program.
_PACKAGE_MANAGER_SUBCOMMANDS = "add audit build ci exec info init install list outdated publish remove run test update"
_PIP_SUBCOMMANDS = "check download freeze install list show uninstall"
_GRADLE_SUBCOMMANDS = "assemble build check clean dependencies test"
ALLOWED_SUBCOMMANDS = frozendict(
    (program, frozenset(subcommands.split()))
    for program, subcommands in {
        "brew": "info install list search services uninstall update upgrade",
        "bun": _PACKAGE_MANAGER_SUBCOMMANDS,
        "bundle": "add exec install update",
        "cargo": "add bench build check clean clippy doc fmt install nextest publish run test tree update",
        "composer": "install remove require update",
        "deno": "check fmt install lint run task test",
        "docker": "build buildx compose cp exec images inspect logs ps pull push restart rm run start stop",
        "dotnet": "add build clean format new publish restore run test",
        "gh": "api auth issue pr release repo run search workflow",
        "git": (
            "add am apply bisect blame branch cat-file check-ignore checkout cherry-pick clean clone commit config "
            "describe diff fetch grep init log ls-files ls-remote ls-tree merge merge-base mv pull push rebase reflog "
            "remote reset restore rev-list rev-parse revert rm shortlog show stash status submodule switch tag worktree"
        ),
        "go": "build clean doc env fmt generate get install list mod run test tool version vet work",
        "gradle": _GRADLE_SUBCOMMANDS,
        "gradlew": _GRADLE_SUBCOMMANDS,
        "helm": "dependency install lint list repo template uninstall upgrade",
        "kubectl": "apply config create delete describe diff exec get logs port-forward rollout top",
        "mise": "exec install run use",
        "mvn": "clean compile install package test verify",
        "npm": _PACKAGE_MANAGER_SUBCOMMANDS,
        "pip": _PIP_SUBCOMMANDS,
        "pip3": _PIP_SUBCOMMANDS,
        "pnpm": _PACKAGE_MANAGER_SUBCOMMANDS,
        "poetry": "add build install lock remove run show update",
        "ruff": "check format",
        "swift": "build package run test",
        "terraform": "apply destroy fmt init output plan show state validate",
        "uv": "add build export init lock pip python remove run sync tool tree venv",
        "yarn": _PACKAGE_MANAGER_SUBCOMMANDS,
    }.items()
)
_NEXT_ARGUMENT = r"[ \t]+([a-z][a-z-]{0,19})(?:[ \t\n;|&]|\Z)"
_GIT_OPTION = rf"-[Cc][ \t]+{_SHELL_TOKEN}|--(?:git-dir|work-tree)={_SHELL_TOKEN}|--no-pager|--no-optional-locks"
_SUBCOMMAND = re.compile(_NEXT_ARGUMENT)
_GIT_SUBCOMMAND = re.compile(rf"(?:[ \t]+(?:{_GIT_OPTION}))*+{_NEXT_ARGUMENT}")

MAX_LABEL_LENGTH = 120
SHELL_TOOLS = ("Bash", "PowerShell")
EDITING_TOOLS = ("Edit", "Write", "MultiEdit", "NotebookEdit")
AGENT_TOOLS = ("Agent", "Task")
SKILL_TOOL = "Skill"

# The labels of prompts that the user wrote.
TYPED_PROMPT_LABEL = "prompt"
QUEUED_PROMPT_LABEL = "queued prompt"


class ToolArguments(msgspec.Struct, gc=False):
    """The fields of a tool call's input that determine its label."""

    file_path: str = ""
    notebook_path: str = ""
    command: str = ""
    subagent_type: str = ""
    skill: str = ""
    server: str = ""
    offset: object = None
    limit: object = None
    pages: object = None


class CallDescription(msgspec.Struct, gc=False):
    """The fields of an Item that are derived from a tool call."""

    group: str
    label: str
    file: str = ""  # the value of `Item.file` for its result
    server: str = ""  # the MCP server whose resource it reads
    subcommand: str = ""


_decode_arguments = msgspec.json.Decoder(ToolArguments).decode


class Kind(StrEnum):
    """A fixed category or a kind of message, in stacking order: the longest-lived content comes first."""

    SYSTEM_AND_TOOLS = "system and tools"
    SYSTEM_PROMPT = "system prompt"
    SYSTEM_TOOLS = "system tools"
    MCP_TOOLS = "mcp tools"
    CUSTOM_AGENTS = "custom agents"
    MEMORY_FILES = "memory files"
    SKILLS = "skills"
    UNATTRIBUTED = "unattributed"
    SUMMARY = "summary"
    REMINDERS = "reminders"
    PROMPTS = "prompts"
    REPLIES = "replies"
    THINKING = "thinking"
    OTHER_CALLS = "other tool calls"
    EDITS = "edits"
    AGENT_RESULTS = "agent results"
    OTHER_RESULTS = "other tool results"
    COMMAND_OUTPUT = "command output"
    IMAGES = "images"
    FILES_READ = "files read"


KINDS = tuple(Kind)
MESSAGE_KINDS = frozenset(KINDS[KINDS.index(Kind.SUMMARY) :])

_KIND_BY_TOOL = frozendict(
    {
        **dict.fromkeys(("Read", "NotebookRead"), Kind.FILES_READ),
        **dict.fromkeys((*SHELL_TOOLS, "BashOutput"), Kind.COMMAND_OUTPUT),
        **dict.fromkeys(("Agent", "Task", "TaskOutput", "Workflow"), Kind.AGENT_RESULTS),
        **dict.fromkeys(EDITING_TOOLS, Kind.EDITS),
    }
)
_KIND_BY_ITEM_TYPE: frozendict[ItemType, Kind] = frozendict(
    {
        # An item type maps to the kind with the same value, if there is one.
        **{ItemType(kind): kind for kind in KINDS if kind.value in ItemType},
        REPLY: Kind.REPLIES,
        IMAGE: Kind.IMAGES,
        ItemType.EVENT: Kind.UNATTRIBUTED,
    }
)


def parse_program(command: str) -> str:
    """Return the name of the program that `command` runs after any `cd` or assignments, or "" if it is ambiguous."""
    match = _PROGRAM.match(command)
    return match[1] if match else ""


def _parse_subcommand(command: str, program: str) -> str:
    """Return `program` and its subcommand, such as `git diff`, or "" if that is not in ALLOWED_SUBCOMMANDS.

    An unrecognized option also gives "", because the next argument may be its value.
    """
    if program not in ALLOWED_SUBCOMMANDS or (prefix := _PROGRAM.match(command)) is None:
        return ""
    match = (_GIT_SUBCOMMAND if program == "git" else _SUBCOMMAND).match(command, prefix.end(1))
    return intern(f"{program} {match[1]}") if match and match[1] in ALLOWED_SUBCOMMANDS[program] else ""


def _parse_cat_path(command: str) -> str:
    """Return the path if `command` is exactly a `cat` of one file, otherwise ""."""
    match = _CAT.fullmatch(command)
    return match[match.lastindex or 0] if match else ""


def parse_mcp_server(tool: str) -> str:
    """Return the server in a `tool` name of the form `mcp__SERVER__NAME`, or "" for any other tool."""
    return tool.removeprefix("mcp__").partition("__")[0] if tool.startswith("mcp__") else ""


def normalize_server_name(server: str) -> str:
    """Return `server` as Claude Code spells it in tool names."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", server[:MAX_LABEL_LENGTH])


def describe_call(block: schema.Block, cwd: str, project: str) -> CallDescription:
    """Describe the tool call in `block`, made in the directory `cwd`. Paths are relative to `project`."""
    tool = intern(block.name[:MAX_LABEL_LENGTH])
    if server := parse_mcp_server(tool):
        return CallDescription(intern(f"mcp {server}"), tool)
    try:
        arguments = _decode_arguments(block.input)
    except ValueError, RecursionError:
        return CallDescription(tool, tool)
    if path := arguments.file_path or arguments.notebook_path:
        path = mask_urls(make_relative_path(path, project))
        return CallDescription(tool, f"{tool} {path}", _format_file_range(path, arguments) if tool == "Read" else "")
    if tool in SHELL_TOOLS:
        return _describe_command(tool, arguments.command, cwd, project)
    if "McpResource" in tool:
        return CallDescription(tool, tool, server=normalize_server_name(arguments.server))
    if tool in AGENT_TOOLS and arguments.subagent_type:
        return CallDescription(tool, f"{tool} {arguments.subagent_type[:MAX_LABEL_LENGTH]}")
    if tool == SKILL_TOOL and arguments.skill:
        return CallDescription(tool, f"{tool} {arguments.skill[:MAX_LABEL_LENGTH]}")
    return CallDescription(tool, tool)


def _format_file_range(path: str, arguments: ToolArguments) -> str:
    """Return `path` with the suffix `#OFFSET+LIMIT` for a partial read, or "" for a read of PDF pages."""
    if arguments.pages:
        return ""
    if arguments.offset or arguments.limit:
        return f"{path}#{values.parse_count(arguments.offset)}+{values.parse_count(arguments.limit)}"
    return path


def _describe_command(shell: str, command: str, cwd: str, project: str) -> CallDescription:
    if cat_path := _parse_cat_path(command):
        path = make_relative_path(posixpath.normpath(posixpath.join(cwd.replace("\\", "/"), cat_path)), project)
        return CallDescription(shell, f"{shell} cat {path}", path)
    program = parse_program(command)
    return CallDescription(shell, intern(f"{shell} {program}".rstrip()), subcommand=_parse_subcommand(command, program))


def redact_unknown_program(label: str) -> str:
    """Return a shell call's `label`, or only the shell's name if its program is not in KNOWN_PROGRAMS.

    Parser revision 1 could mistake part of an argument for the program.
    """
    shell, _, rest = label.partition(" ")
    return label if rest.partition(" ")[0] in KNOWN_PROGRAMS else shell


def make_relative_path(path: str, project: str) -> str:
    """Return `path` with forward slashes, relative to `project` if it is inside that directory."""
    path = path[: values.MAX_TEXT_LENGTH].replace("\\", "/")
    return path.removeprefix(project.replace("\\", "/") + "/") if project else path


def classify_item(item: Item) -> Kind:
    item_type = item.type
    if item_type is RESULT:
        return _KIND_BY_TOOL.get(item.group) or Kind.OTHER_RESULTS
    if item_type is CALL:
        return Kind.EDITS if item.group in EDITING_TOOLS else Kind.OTHER_CALLS
    if item_type is PROMPT:
        return Kind.PROMPTS if item.label in (TYPED_PROMPT_LABEL, QUEUED_PROMPT_LABEL) else Kind.AGENT_RESULTS
    if item_type is REMINDER:
        return Kind.FILES_READ if item.file else Kind.REMINDERS  # an attached file
    return _KIND_BY_ITEM_TYPE[item_type]
