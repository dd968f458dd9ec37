// The variant of key_hook.js that every client can load. With it, keys reach a docked or inline pane only after a click.
export function registerKeys() {}

export const HAS_KEY_HOOK = false
