// Passes on the keys of a docked or inline pane without a click in it.
// A client that lacks the event `ui.key` refuses any module that names it, so this replaces keys.js only for newer ones.
import { handleKey } from "./pane.js"

export function registerKeys(on) {
  on("ui.key", { component: "Pane", requestId: "ctxlens" }, ($, event, next) => (handleKey($, event) ? {} : next(event)))
}

export const HAS_KEY_HOOK = true
