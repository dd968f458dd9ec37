"""Drives the real pane, with its real session worker, on a headless screen."""

import asyncio
import os
import threading
import time
from contextlib import asynccontextmanager

from ctxlens_tui.app.tui.app import LensApp
from ctxlens_tui.app.tui.session_worker import SessionWorker
from ctxlens_tui.feeds.discovery.catalog import PaneLocation
from ctxlens_tui.feeds.index.lookup import resolve_session
from ctxlens_tui.feeds.storage.config import read_config
from ctxlens_tui.widgets.charts import plot


class PaneDriver:
    def __init__(self, app, pilot):
        self.app = app
        self.pilot = pilot

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips()) + "\n"

    @property
    def style_map(self):
        """The screen with one symbol for each cell's style, followed by a legend of the symbols."""
        symbols, rows = {}, []
        for strip in self.app.screen._compositor.render_strips():
            row = ""
            for segment in strip:
                if segment.text:
                    symbol = symbols.setdefault(_format_style(segment), chr(ord("0") + len(symbols)))
                    row += symbol * segment.cell_length
            rows.append(row)
        legend = [f"{symbol} {style}" for style, symbol in symbols.items()]
        return "\n".join([*rows, *legend]) + "\n"

    @property
    def snapshot(self):
        return self.app.dashboard.snapshot

    @property
    def notifications(self):
        return [notification.full_text for notification in self.app.notifications]

    async def wait_until(self, condition, timeout_seconds=20):
        """Wait until `condition()` is true. Fail after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s:\n{self.text}{self.notifications}"
            await asyncio.sleep(0.01)

    async def wait_for_text(self, *substrings):
        """Wait until the screen contains all `substrings`, and return its text."""
        await self.wait_until(lambda: all(substring in self.text for substring in substrings))
        return self.text

    async def wait_until_idle(self):
        """Wait until the session is completely read and drawn, and return the screen's text."""
        await self.wait_until(lambda: self.snapshot is not None and self.snapshot.load_progress is None)
        for _ in range(2):  # the second job runs only after the first job's snapshot is posted
            job_done = threading.Event()
            self.app.session_worker.update_session(lambda _, job_done=job_done: job_done.set())
            await self.wait_until(job_done.is_set)
        await self.pilot.pause()
        return self.text

    async def wait_for_quota_use(self):
        """Wait until a subscriber's session is priced with the index's first result, and return the screen's text."""
        await self.wait_until_idle()
        await self.wait_until(lambda: self.app.quota_use_tracker.has_result or not self.snapshot.has_subscription)
        return await self.wait_until_idle()

    async def press_keys(self, *keys):
        """Press `keys`, waiting after each until the pane is idle. Return the screen's text."""
        for key in keys:
            await self.pilot.press(key)
            await self.wait_until_idle()
        return self.text


def _format_style(segment):
    return str(segment.style.clear_meta_and_links() if segment.style else "")


@asynccontextmanager
async def open_pane(home, session_reference=None, size=(64, 36), clock=time.time, **app_options):
    """Run the pane and yield its PaneDriver. `session_reference` is an ID or a path; None follows the directory."""
    plot.load_plotext()
    target = resolve_session(home, str(session_reference)) if session_reference else PaneLocation(os.getcwd())
    app = LensApp(SessionWorker(home, target, clock), read_config(home), clock, **app_options)
    async with app.run_test(size=size) as pilot:
        yield PaneDriver(app, pilot)


def capture_screen(home, session_reference, *keys, size=(64, 36), clock=time.time):
    """Open the pane, press `keys` and return the screen's text."""

    async def run_pane():
        async with open_pane(home, session_reference, size, clock) as pane:
            await pane.wait_until_idle()
            return await pane.press_keys(*keys)

    return asyncio.run(run_pane())
