// ctxlens's plugin for Claude Code. It only forwards events to PROGRAM, which holds all the logic.
// `ctxlens-tui install` writes this file and substitutes the path of `ctxlens-hook`.
import { registerAgentRows } from "./agents.js"
import { registerAlerts } from "./alerts.js"
import { HAS_KEY_HOOK, registerKeys } from "./keys.js"
import { registerPane } from "./pane.js"

const PROGRAM = "@PROGRAM@"
const TURN_TIMEOUT_MS = 500
const COMMAND = {
  name: "ctxlens",
  description: "Open or close the ctxlens pane",
  argumentHint: "[spend|limits|advice|sessions]",
  immediate: true,
}

// A missing, failing or slow ctxlens must never raise an error in a session. `ctxlens-tui doctor` reports it.
const ignoreErrors = async callback => {
  try {
    return await callback()
  } catch {
    return undefined
  }
}

export const register = on => {
  registerAgentRows(on)
  registerAlerts(on)
  registerPane(on, HAS_KEY_HOOK)
  registerKeys(on)

  on("session.start", async ($, event, next) => {
    await ignoreErrors(() => $.command.register(COMMAND))
    return next(event)
  })

  on("turn.complete", async ($, event, next) => {
    if (!event.agentId) {
      await ignoreErrors(async () => {
        // Forward only the event's turnId, because the event also contains the response text.
        const usage = await $.session.usage({ breakdown: "summary" })
        const turn = { session_id: await $.session.id(), cwd: await $.session.cwd(), turn: event.turnId, usage }
        await $.process.run([PROGRAM, "turn"], { stdin: JSON.stringify(turn), timeoutMs: TURN_TIMEOUT_MS })
      })
    }
    return next(event)
  })
}
