"""Read the pane's configuration from `config.toml`. The struct fields are the configuration keys."""

import re
from typing import Annotated, Literal
lazy import tomllib

import msgspec
from msgspec import Meta, Struct

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.storage.files import read_small_file
from ctxlens_tui.feeds.storage.paths import AppPaths

NonNegativeFloat = Annotated[float, Meta(ge=0)]


class ConfigError(CtxlensError):
    """The configuration file is unreadable or invalid."""


class AlertSettings(Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True
    compaction_turns: Annotated[int, Meta(ge=0)] = 2
    compaction_percent: Annotated[float, Meta(ge=0, le=100)] = 90
    cold_seconds: NonNegativeFloat = 60
    cold_tokens: NonNegativeFloat = 50_000
    miss_usd: NonNegativeFloat = 0.25
    waiting_seconds: NonNegativeFloat = 60  # 0 disables the alert
    rate_limits: bool = True
    bell: bool = False
    command: str = ""


class PaneConfig(Struct, frozen=True, forbid_unknown_fields=True):
    theme: str = "textual-dark"
    unit: Literal["quota", "usd"] = "quota"  # a subscriber's; without a subscription it is always dollars
    placement: Literal["auto", "split", "client"] = "auto"  # where `/ctxlens` opens the lens
    alerts: AlertSettings = AlertSettings()


def read_config(app_paths: AppPaths) -> PaneConfig:
    """Return the configuration, or the defaults if the file does not exist. Raise ConfigError if it is unusable."""
    try:
        content = read_small_file(app_paths.config_path).decode("utf-8-sig")
        return msgspec.convert(tomllib.loads(content), PaneConfig)
    except FileNotFoundError, NotADirectoryError:
        return PaneConfig()
    except OSError as error:
        message = text.describe_error(error)
    except UnicodeDecodeError:
        message = "not UTF-8 text"
    except (ValueError, RecursionError) as error:
        message = re.sub(r"(.*) - at `\$\.(.*)`", r"\2: \1", str(error)).replace(
            "Object contains unknown field", "unknown key"
        )
    raise ConfigError(text.sanitize_line(f"{app_paths.config_path}: {message}"))
