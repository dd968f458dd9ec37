// Forwards the agent panel's data to PROGRAM while the panel has rows, and draws the row bodies that it returns.
const PROGRAM = "@PROGRAM@"
// The schedule of `subagentStatusLine`, which the feed's readers assume.
const FIRST_TICK_DELAY_MS = 300
const TICK_INTERVAL_MS = 5000
const TICK_TIMEOUT_MS = 5000

let isTimerActive = false
let columns
let bodiesById = {}

async function sendTick($, agents) {
  const tick = {
    session_id: await $.session.id(),
    cwd: await $.session.cwd(),
    info: await $.session.info(),
    subagentStatusLine: (await $.settings.read()).subagentStatusLine,
    columns,
    agents,
  }
  const options = { stdin: JSON.stringify(tick), env: await $.process.hookEnv(), timeoutMs: TICK_TIMEOUT_MS }
  const { stdout } = await $.process.run([PROGRAM, "agents"], options)
  const rows = stdout.split("\n").filter(Boolean).map(line => JSON.parse(line))
  return Object.fromEntries(rows.map(row => [row.id, row.content]))
}

// A failure restores the client's own rows, because an outdated body would show a wrong number.
async function updateRows($) {
  const agents = (await $.agent.list().catch(() => [])).filter(agent => agent.hasRow)
  isTimerActive = agents.length > 0
  const previousBodies = JSON.stringify(bodiesById)
  bodiesById = isTimerActive ? await sendTick($, agents).catch(() => ({})) : {}
  if (isTimerActive) $.clock.after(TICK_INTERVAL_MS, () => updateRows($))
  if (JSON.stringify(bodiesById) !== previousBodies) $.ui.invalidate("ui.render")
}

export const registerAgentRows = on => {
  on("ui.render", { component: "AgentRow" }, ($, event, next) => {
    columns = event.props.columns ?? columns
    if (!isTimerActive) {
      isTimerActive = true
      $.clock.after(FIRST_TICK_DELAY_MS, () => updateRows($))
    }
    const body = bodiesById[event.props.id]
    return next(body ? { ...event, props: { ...event.props, body } } : event)
  })
}
