"""Converts Claude Code's keys and pointer events to Textual's."""

import unicodedata

from textual import events
from textual.keys import KEY_NAME_REPLACEMENTS, Keys

from ctxlens_tui.app.tui.client.protocol import KeyInput, PointerInput, WheelInput

KEY_ALIASES = frozendict({"return": "enter", "space": " "})
NAMED_KEYS = frozenset(key.value for key in Keys)
POINTER_EVENT_TYPES = frozendict(down=events.MouseDown, move=events.MouseMove, up=events.MouseUp)
BUTTON_NUMBERS = frozendict({None: 0, "left": 1, "middle": 2, "right": 3})
MAX_WHEEL_EVENTS = 20


def convert_key(message: KeyInput) -> list[events.Key]:
    """Return the event of one key, or an event for each character if several were read at once."""
    key = KEY_ALIASES.get(message.key, message.key)
    is_named = len(key) > 1 and key in NAMED_KEYS
    modifiers = {"alt": message.meta, "ctrl": message.ctrl, "shift": message.shift and is_named}
    prefix = "".join(f"{name}+" for name, is_held in modifiers.items() if is_held)
    if is_named or prefix:
        return [events.Key(prefix + key, None)]
    characters = key.upper() if message.shift and len(key) == 1 else key
    return [events.Key(_get_key_name(character), character) for character in characters if character.isprintable()]


def convert_pointer(message: PointerInput) -> events.MouseEvent:
    return _create_mouse_event(POINTER_EVENT_TYPES[message.action], message, BUTTON_NUMBERS[message.button])


def convert_wheel(message: WheelInput) -> list[events.MouseEvent]:
    event_type = events.MouseScrollUp if message.rows < 0 else events.MouseScrollDown
    return [_create_mouse_event(event_type, message, 0) for _ in range(min(abs(message.rows), MAX_WHEEL_EVENTS))]


def _get_key_name(character: str) -> str:
    """Return the name that Textual's bindings use for `character`, such as `dollar_sign`."""
    if character.isalnum():
        return character
    name = unicodedata.name(character, character).lower().replace("-", "_").replace(" ", "_")
    return KEY_NAME_REPLACEMENTS.get(name, name)


def _create_mouse_event(
    event_type: type[events.MouseEvent], position: PointerInput | WheelInput, button: int
) -> events.MouseEvent:
    x, y = position.x, position.y
    return event_type(None, x, y, delta_x=0, delta_y=0, button=button, shift=False, meta=False, ctrl=False)
