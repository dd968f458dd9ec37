"""Masks the values in a label that may be secrets. If the end of a value is ambiguous, the rest is masked too.

Every pattern starts at a token boundary and either is possessive or has a bounded length, so matching is linear.
"""

import re
from collections.abc import Callable

MASK = "***"
QUOTES = ("'", '"', "`")

# A part of a shell token that ends at the same index in sh and PowerShell.
_SUBSTITUTION = r"""\$\([^"'`\\()]*+\)|\$\{[^"'`\\(){}]*+\}|\$(?![({])"""
_QUOTED = rf""""(?:[^"`\\$]|\\[^"]|{_SUBSTITUTION})*+"|'[^']*+(?<!\\)'"""
_TOKEN_PART = rf"""{_QUOTED}|{_SUBSTITUTION}|\\[^"'`]|[^ \t\r\n"'`\\$;&|(){{\[“”„‘’‚‛]|[;&|)](?![ \t\r\n;&|)]|\Z)"""
_SHELL_TOKEN = rf"(?:{_TOKEN_PART})*+(?:(?=[ \t\r\n;&|)]|\Z)|.*)"
_SINGLE_TOKEN = re.compile(_SHELL_TOKEN, re.DOTALL)
_SCHEME_AND_TOKEN = re.compile(rf"(?:[A-Za-z][\w-]*+[ \t]++(?![-;&|]|https?://))?{_SHELL_TOKEN}", re.DOTALL)
_STATEMENT = re.compile(rf"(?:(?!;)(?:{_TOKEN_PART}|[ \t]))*+(?:(?=[\r\n;]|\Z)|.*)", re.DOTALL)

_SECRET_NAME = re.compile(
    r"(?:passw(?:or)?d|secret)(?!.{0,40}[-_](?:file|stdin)$)"
    r"|(?:(?<!by)pass|passphrase|pwd?|token|key|credentials?|creds|auth|authorization|cookie|jwt|dsn|bearer)$",
    re.IGNORECASE,
)
_NAME_AND_OPERATOR = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]++)(?:\[[^\[\]\s]{0,40}\])?(?:\\?["'])?[\]}]?"""
    r"(?P<operator>[ \t]*+[+:?]?=(?![=>])[ \t]*+|:(?!:|//)[ \t]*+|[ \t]++(?![-;&|>]))"
)
_POWERSHELL_VARIABLE = re.compile(r"\$\{?(?:\w+:)?\Z")
_COMMAND_BEFORE_SECRET = re.compile(
    r"""(?<![\w-])(?:
        (?:setx|setenv|set[ ]-[gxUl]{1,4})[ ]++\w++[ ]++
        | SetEnvironmentVariable\([^,()]{1,100},[ ]*+
        | (?:-u|--user|--proxy-user)[ =]?["']?[\w.@$-]*+:
        | (?:mysql|mariadb|sshpass)[^\n;&|]{0,200}?[ ]-p(?:(?<=sshpass[ ]-p)[ ])?
        | Bearer[ ]++(?=[\w.~+/-]{0,40}\d)
    )""",
    re.VERBOSE,
)
_URL = re.compile(r"(?<=://)\S++")
_AUTHORITY = re.compile(r"[^/?#]*+")
_HOST_AND_PORT = re.compile(r"(?:\[[^\]]*+\]|[^:@]*+)(?::(?:\d++|\$\{?\w++\}?))?")
_URL_BEFORE_QUERY = re.compile(r"(?<![\w+.-])[\w+.-]++://[^\s?]*+(?P<query>\?)?")
_QUOTE_AFTER_WORD = re.compile(r"(?<=\w)(?<! -\w)")  # closes a string or is an apostrophe, unlike that of `-H'…'`
_CREDENTIALS_WITHOUT_SCHEME = re.compile(r"""(?<![^\s"'])((?!mailto:|npm:)[\w.-]++:)[^\s"'/@]++(?=@(?!sha256:))""")


def mask_secrets(text: str) -> str:
    """Replace assigned values, secret options and headers, and URL credentials and queries in `text` with MASK."""
    text = _mask_values(mask_urls(text), _NAME_AND_OPERATOR, _select_value_pattern)
    text = _mask_values(text, _COMMAND_BEFORE_SECRET, lambda _: _SINGLE_TOKEN)
    return _CREDENTIALS_WITHOUT_SCHEME.sub(rf"\1{MASK}", text)


def mask_urls(text: str) -> str:
    """Replace the credentials and the query of each URL in `text` with MASK."""
    text = _URL.sub(lambda match: "://".join(map(_mask_credentials, match[0].split("://"))), text)
    return _mask_values(text, _URL_BEFORE_QUERY, lambda prefix: _SINGLE_TOKEN if prefix["query"] else None)


def _mask_credentials(url: str) -> str:
    """Mask everything before the last `@` in `url`, the text after `://`, unless it starts with a host and port."""
    authority = _AUTHORITY.match(url)
    if "@" not in url or (authority and _HOST_AND_PORT.fullmatch(authority[0])):
        return url
    return MASK + url[url.rindex("@") :]


def _mask_values(
    text: str, prefix_pattern: re.Pattern[str], select_pattern: Callable[[re.Match[str]], re.Pattern[str] | None]
) -> str:
    """Mask the value after each match of `prefix_pattern`. `select_pattern` returns None for a harmless value."""
    parts, copied_until, position = [], 0, 0
    while prefix := prefix_pattern.search(text, position):
        position = prefix.end()
        if (value_pattern := select_pattern(prefix)) is None:
            continue
        quote_index = _find_open_quote(prefix)
        quote = "" if quote_index is None else text[quote_index]
        value = value_pattern.match(text, position) if quote_index is None else _SINGLE_TOKEN.match(text, quote_index)
        if value and text[position : value.end()] not in ("", quote):
            parts += [text[copied_until:position], MASK, quote if value[0].endswith(quote) else ""]
            copied_until = position = value.end()
    return "".join(parts) + text[copied_until:]


def _find_open_quote(prefix: re.Match[str]) -> int | None:
    """Return the index of a quote that encloses both `prefix` and its value, as in `-e "NAME=a b"`."""
    text, start = prefix.string, prefix.start()
    indexes = [index for index in range(max(0, start - 1), prefix.end()) if text[index] in QUOTES]
    return indexes[0] if len(indexes) == 1 and not _QUOTE_AFTER_WORD.match(text, indexes[0]) else None


def _select_value_pattern(prefix: re.Match[str]) -> re.Pattern[str] | None:
    """Return the pattern of the value after a match of _NAME_AND_OPERATOR, or None if that value stays visible."""
    name, operator = prefix["name"], prefix["operator"]
    preceding = prefix.string[max(0, prefix.start() - 16) : prefix.start()]
    is_secret, is_in_path = bool(_SECRET_NAME.search(name)), preceding.endswith("/")
    if operator.isspace():
        return _SINGLE_TOKEN if is_secret and name.startswith("-") else None
    if "=" not in operator:
        if not is_secret or is_in_path or name.lower() in ("auth", "pass"):  # as in the subject `auth: fix login`
            return None
        return _SCHEME_AND_TOKEN if name.lower().endswith("authorization") else _SINGLE_TOKEN
    if operator != operator.strip():
        if _POWERSHELL_VARIABLE.search(preceding):
            return _STATEMENT
        is_assignment = operator[0].isspace() and name.isupper()  # `NAME= command` assigns nothing
        return _SINGLE_TOKEN if is_secret or is_assignment else None
    if name.startswith("--"):
        return _SINGLE_TOKEN if is_secret else None
    if name.startswith("-") or is_in_path:  # `-count=1` and `data/year=2024`, but not `-DNAME=x` or `s/NAME=x/`
        return _SINGLE_TOKEN if is_secret or not name.islower() else None
    return _SINGLE_TOKEN
