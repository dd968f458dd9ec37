// Runs `/ctxlens`, and connects Claude Code's pane to the process that draws it: input goes in and frames come out.
const PROGRAM = "@PROGRAM@"
const PANE_ID = "ctxlens"
const COMMAND_TIMEOUT_MS = 15000
const EXIT_TIMEOUT_MS = 3000
const STATE_INTERVAL_MS = 1000 // no event reports a new theme, and older clients have none for `/clear` or `/resume`
const NO_REPLY_MESSAGE = "ctxlens did not respond. Run `ctxlens-tui doctor` to check the setup."
const EMPTY_FRAME = { rows: [], background: null, handles_escape: false }

let pane // undefined while the pane is closed
let hasKeyHook = false
let lastPosted = { instanceId: undefined, number: 0 }

const ignoreErrors = async callback => {
  try {
    return await callback()
  } catch {
    return undefined
  }
}

async function forwardCommand($, request) {
  const init = { stdin: JSON.stringify(request), timeoutMs: COMMAND_TIMEOUT_MS }
  const reply = JSON.parse((await $.process.run([PROGRAM, "command"], init)).stdout)
  if (reply.close) await closePane($, pane)
  try {
    if (reply.open) await openPane($, reply.open)
    return reply
  } catch {
    // An older client lacks `$.process.open`, which only a call can reveal.
    await closePane($, pane)
    return forwardCommand($, { ...request, can_draw: false, is_open: false })
  }
}

async function runCommand($, event) {
  const surfaces = await $.session.surfaces()
  const request = {
    session_id: await $.session.id(),
    arguments: event.args,
    surfaces,
    can_draw: true,
    is_open: Boolean(pane),
    is_fullscreen: event.presentation?.isFullscreen,
  }
  const reply = (await ignoreErrors(() => forwardCommand($, request))) ?? { message: NO_REPLY_MESSAGE }
  if (!reply.message) return {}
  if (!surfaces.includes("terminal")) return { text: reply.message, isTextDisplayOnly: true }
  $.ui.log(reply.message) // an older client would send a command's `text` to the model
  return {}
}

async function openPane($, { options, argv, input, crash_message }) {
  if (!pane) {
    const { token } = await $.process.open({ argv })
    pane = { token, frame: EMPTY_FRAME, errorMessage: crash_message, pendingInput: [], sendQueue: Promise.resolve() }
    const openedPane = pane
    $.clock.after(0, () => readOutput($, openedPane))
    pane.stateTimer = $.clock.every(STATE_INTERVAL_MS, () => sendState($))
  }
  pane.pendingInput.push(...input)
  sendState($)
  await $.ui.open({ ...options, id: PANE_ID })
}

async function closePane($, closedPane) {
  if (closedPane !== pane) return
  stopProcess($)
  await ignoreErrors(() => $.ui.close({ id: PANE_ID }))
}

// The process exits at EOF on its stdin. `close` kills it if it has not.
function stopProcess($) {
  if (!pane) return
  const { token, stateTimer } = pane
  stateTimer.cancel()
  pane = undefined
  ignoreErrors(() => $.process.end({ token }))
  $.clock.after(EXIT_TIMEOUT_MS, () => ignoreErrors(() => $.process.close({ token })))
}

async function readOutput($, source) {
  const exit = await ignoreErrors(async () => {
    for (let partialLine = ""; ; ) {
      const chunk = await $.process.read({ token: source.token })
      if (chunk.exit) return chunk.exit
      if (chunk.stream !== "stdout") continue
      const lines = (partialLine + chunk.text).split("\n")
      partialLine = lines.pop()
      for (const line of lines) await ignoreErrors(() => handleOutput($, source, JSON.parse(line)))
    }
  })
  if (source === pane && exit?.code !== 0) $.ui.log(source.errorMessage)
  await closePane($, source)
}

async function handleOutput($, source, message) {
  if (message.type === "frame") {
    source.frame = message
    $.ui.invalidate("ui.render")
  } else if (message.type === "copy") {
    await $.ui.copy({ text: message.text })
  } else if (message.type === "error") {
    source.errorMessage = message.text
  }
}

// `getMessages` may be asynchronous. The queue keeps the messages in order, and no hook waits for it.
function enqueueInput($, getMessages) {
  const target = pane
  if (!target) return
  target.sendQueue = target.sendQueue.then(() =>
    ignoreErrors(async () => {
      const lines = (await getMessages(target)).map(message => `${JSON.stringify(message)}\n`)
      if (lines.length) await $.process.send({ token: target.token, text: lines.join("") })
    }),
  )
}

function sendInput($, message) {
  enqueueInput($, () => [message])
}

// `$.config.list` computes every row of /config, so it runs again only after the saved theme has changed.
async function readTheme($, target) {
  const savedTheme = (await $.settings.read()).theme
  if (!target.theme || savedTheme !== target.savedTheme) {
    target.savedTheme = savedTheme
    target.theme = (await $.config.list()).find(row => row.key === "theme")?.value
  }
  return target.theme
}

// Sends the state if it has changed, then the input that had to wait for the first state.
function sendState($) {
  enqueueInput($, async target => {
    if (!target.props) return []
    const state = {
      type: "state",
      columns: target.props.bodyColumns,
      rows: target.props.scroll.bodyRows,
      session_id: await $.session.id(),
      transcript_path: (await ignoreErrors(() => $.session.info()))?.transcriptPath,
      theme: await ignoreErrors(() => readTheme($, target)),
      needs_click: !hasKeyHook && target.props.placement !== "full",
    }
    const hasChanged = JSON.stringify(state) !== JSON.stringify(target.state)
    target.state = state
    return [...(hasChanged ? [state] : []), ...target.pendingInput.splice(0)]
  })
}

// Returns whether the pane took the key.
export function handleKey($, { key, ctrl, shift, meta }) {
  if (!pane || (key === "escape" && !pane.frame.handles_escape)) return false
  sendInput($, { type: "key", key, ctrl, shift, meta })
  return true
}

export function registerPane(on, isKeyHookRegistered) {
  hasKeyHook = isKeyHookRegistered

  on("command.run", { command: "ctxlens" }, ($, event) => runCommand($, event))

  on("ui.render", { component: "Pane", requestId: "ctxlens" }, ($, event, next) => {
    if (!pane) {
      $.clock.after(0, () => closePane($, undefined)) // a reload of the plugin has ended the process
      return next(event)
    }
    if (event.surface !== "terminal") return next(event)
    if (JSON.stringify(event.props) !== JSON.stringify(pane.props)) {
      pane.props = event.props
      $.clock.after(0, () => sendState($))
    }
    const { Client } = $.ui.resolve(event)
    const size = { width: event.props.bodyColumns, height: event.props.scroll.bodyRows }
    return Client({ ...size, key: "cells", module: "./cells.js", props: pane.frame, autoFocus: true })
  })

  on("ui.message", { requestId: "ctxlens" }, ($, { data: { instanceId, events } }) => {
    const lastNumber = instanceId === lastPosted.instanceId ? lastPosted.number : 0
    lastPosted = { instanceId, number: events.at(-1).number }
    enqueueInput($, () => events.filter(({ number }) => number > lastNumber).map(({ message }) => message))
    return {}
  })

  on("ui.scroll", { component: "Pane", requestId: "ctxlens" }, ($, { pointer, by }) => {
    if (pointer) sendInput($, { type: "wheel", x: pointer.column, y: pointer.row, rows: by })
    return {}
  })

  // In a full-size pane, Tab would move the focus to the close button.
  on("ui.focus", { component: "Pane", requestId: "ctxlens" }, ($, event, next) => {
    if (pane?.props?.placement !== "full" || event.origin.kind !== "person" || event.element) return next(event)
    sendInput($, { type: "key", key: "tab" })
    return { deny: "The pane handles Tab." }
  })

  on("ui.fault", { requestId: "ctxlens" }, async ($, event, next) => {
    if (pane) $.ui.log(pane.errorMessage)
    await closePane($, pane)
    return next(event)
  })

  on("ui.close", { id: "ctxlens" }, ($, event, next) => {
    stopProcess($)
    return next(event)
  })
}
