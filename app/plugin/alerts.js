// Displays what `PROGRAM alerts` returns: toasts, and a notice above the prompt while the user types into a cold cache.
// Every check starts from a timer, so that no hook waits for it.
const PROGRAM = "@PROGRAM@"
const CHECK_TIMEOUT_MS = 30000
const MIN_CHECK_INTERVAL_MS = 5000
const WRITE_DELAY_MS = 800 // the client writes its transcript, and runs the status line, shortly after an event
const TOAST_TIMEOUT_MS = 12000

let promptState // undefined until a prompt is drawn, which never happens under `claude -p`
let noticeVariants = []
let noticeRevision = 0 // a check's notice is discarded if this changed while it ran
let isChecking = false
let isCheckQueued = false
let lastAlertCheckAt = 0
let polledTokens
let selectedModel // set from a model switch until the next turn
let alertTimer, noticeTimer, expiryTimer, pollTimer

function setNotice($, variants) {
  if (variants.length || noticeVariants.length) $.ui.invalidate("ui.render")
  noticeVariants = variants
}

async function runCheck($) {
  const revision = noticeRevision
  const isTyping = promptState.isTyping && !noticeTimer
  const request = { session_id: await $.session.id(), is_typing: isTyping, selected_model: selectedModel }
  const { stdout } = await $.process.run([PROGRAM, "alerts"], { stdin: JSON.stringify(request), timeoutMs: CHECK_TIMEOUT_MS })
  const result = JSON.parse(stdout)
  for (const toast of result.toasts) $.ui.toast(toast, { timeoutMs: TOAST_TIMEOUT_MS })
  if (revision !== noticeRevision) return
  setNotice($, result.notice_variants)
  expiryTimer?.cancel()
  if (result.recheck_seconds) expiryTimer = $.clock.after(Math.ceil(1000 * result.recheck_seconds), () => queueCheck($))
}

// Runs one check at a time. Calls during a check are merged into one more.
async function queueCheck($) {
  isCheckQueued = true
  if (isChecking) return
  isChecking = true
  while (isCheckQueued) {
    isCheckQueued = false
    // A missing, failing or slow ctxlens shows nothing.
    await runCheck($).catch(() => setNotice($, []))
  }
  isChecking = false
}

function scheduleAlertCheck($) {
  if (!promptState || alertTimer) return
  alertTimer = $.clock.after(Math.max(WRITE_DELAY_MS, lastAlertCheckAt + MIN_CHECK_INTERVAL_MS - Date.now()), () => {
    alertTimer = undefined
    lastAlertCheckAt = Date.now()
    return queueCheck($)
  })
}

// `session.measure` fires during a turn only if a rate limit changes, but a long turn can also fill the window.
async function pollContextTokens($) {
  const usage = await $.session.usage().catch(() => undefined)
  if (usage?.context.tokens !== polledTokens) scheduleAlertCheck($)
  polledTokens = usage?.context.tokens
}

// Removes the notice, and computes it again after `delayMs` if the user is then typing.
function resetNotice($, delayMs) {
  if (!promptState) return
  noticeRevision += 1
  setNotice($, [])
  expiryTimer?.cancel()
  noticeTimer?.cancel()
  noticeTimer = $.clock.after(delayMs, () => {
    noticeTimer = undefined
    return promptState.isTyping && queueCheck($)
  })
}

function handlePromptState($, { isDraft, isWorking, isShellMode }) {
  const previous = promptState
  promptState = { isWorking, isTyping: isDraft && !isWorking && !isShellMode }
  if (isWorking !== previous?.isWorking) {
    pollTimer?.cancel()
    if (isWorking) selectedModel = undefined
    if (isWorking) pollTimer = $.clock.every(MIN_CHECK_INTERVAL_MS, () => pollContextTokens($))
  }
  if (promptState.isTyping === previous?.isTyping) return
  if (!promptState.isTyping || previous?.isWorking) resetNotice($, WRITE_DELAY_MS)
  else if (!noticeTimer) resetNotice($, 0)
}

function handleCacheChange($, event, next) {
  resetNotice($, WRITE_DELAY_MS)
  return next(event)
}

export function registerAlerts(on) {
  on("session.measure", ($, event, next) => {
    polledTokens = event.context.tokens
    scheduleAlertCheck($)
    return next(event)
  })

  on("classic.SessionStart", handleCacheChange)
  on("classic.PostCompact", handleCacheChange)
  on("classic.PostModelSwitch", ($, event, next) => {
    selectedModel = event.to_model
    return handleCacheChange($, event, next)
  })

  on("ui.render", { component: "PromptHint" }, ($, event, next) => {
    handlePromptState($, event.props)
    return next(event)
  })

  on("ui.render", { component: "AbovePrompt" }, ($, event, next) => {
    const { hasSurvey, bodyColumns, view } = event.props
    if (!noticeVariants.length || hasSurvey || view?.agentId) return next(event)
    const notice = noticeVariants.find(variant => variant.length <= bodyColumns) ?? noticeVariants.at(-1)
    return $.ui.resolve(event).Text({ color: "warning", wrap: "truncate-end", children: notice })
  })
}
