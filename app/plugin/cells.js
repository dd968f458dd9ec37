// Draws a frame in the pane, and posts keys and pointer events to pane.js.
// A post replaces an undelivered one, so each repeats the latest events, which are numbered.
const MAX_POSTED_EVENTS = 256
const instanceId = Math.random()
let eventCount = 0
let recentEvents = []

export default function Cells({ rows, background }, surface) {
  const { Box, Text } = surface.elements
  const postEvent = message => {
    recentEvents = [...recentEvents, { number: ++eventCount, message }].slice(-MAX_POSTED_EVENTS)
    surface.post({ instanceId, events: recentEvents })
  }
  surface.onKey(key => postEvent({ ...key, type: "key" }))
  surface.onPointer(({ type, x, y, button }) => {
    if (button) postEvent({ type: "pointer", action: type, x, y, button })
  })
  const drawRun = ([text, style]) => (style ? Text({ ...style, children: text }) : text)
  return Box({
    flexDirection: "column",
    width: "100%",
    height: "100%",
    ...(background && { backgroundColor: background }),
    children: rows.map(runs => Text({ wrap: "clip", children: runs.map(drawRun) })),
  })
}
