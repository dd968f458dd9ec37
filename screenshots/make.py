"""Renders every SVG in this directory from the demo sessions. Usage: python screenshots/make.py"""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from textual.pilot import Pilot

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.app.tui.app import LensApp
from ctxlens_tui.app.tui.session_worker import SessionWorker
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.storage.config import PaneConfig

NOW = 1_790_000_000
RENDER_DELAY_SECONDS = 1.5
POLL_INTERVAL_SECONDS = 0.1
TICK_SECONDS = 1.2
SIDE_PANE_SIZE, WIDE_SIZE = (64, 36), (124, 32)


@dataclass
class Screenshot:
    size: tuple[int, int]
    keys: str = ""  # to press before the capture, separated by spaces
    request_count: int = 0  # to add to the demo session before the app starts
    theme: str = "textual-dark"
    has_clients: bool = False  # whether several sessions are running


@dataclass
class Frame:
    """One frame of the animation."""

    request_count: int = 0  # to add since the previous frame
    keys: str = ""
    duration_ticks: int = 1


@dataclass
class DemoDriver:
    app: LensApp
    pilot: Pilot[None]
    request_generator: Iterator[None]

    async def capture_svg(self, request_count: int, keys: str) -> str:
        """Add `request_count` requests to the session, press `keys` and return the screen as SVG."""
        for _ in range(request_count):
            next(self.request_generator)
        await self.wait_until_rendered()
        for key in keys.split():
            await self.pilot.press(key)
            await self.wait_until_rendered()
        return self.app.export_screenshot(simplify=True)

    async def wait_until_rendered(self) -> None:
        """Wait for the index, without which costs are in dollars, and then for the screen."""
        await self.pilot.pause(POLL_INTERVAL_SECONDS)
        while not (self.app.quota_use_tracker.has_result and self.app.index_worker.is_idle):
            await self.pilot.pause(POLL_INTERVAL_SECONDS)
        await self.pilot.pause(RENDER_DELAY_SECONDS)


SCREENSHOTS = {
    "wide": Screenshot(WIDE_SIZE, request_count=90),
    "lens": Screenshot(SIDE_PANE_SIZE, request_count=90, has_clients=True),
    "contents": Screenshot(SIDE_PANE_SIZE, "2", 40),
    "turns": Screenshot(SIDE_PANE_SIZE, "6 o", 40),
    "cache": Screenshot(SIDE_PANE_SIZE, "3"),
    "compaction": Screenshot(SIDE_PANE_SIZE, "enter", 125),
    "past": Screenshot(SIDE_PANE_SIZE, "c", 125, "textual-light"),
    "strip": Screenshot((200, 12), request_count=160),
    "sessions": Screenshot((124, 20), "s", has_clients=True),
    "limits": Screenshot(WIDE_SIZE, "l"),
    "spend": Screenshot(WIDE_SIZE, "dollar_sign down enter down enter"),
    "advice": Screenshot(WIDE_SIZE, "dollar_sign a"),
}
ANIMATION_FRAMES = (
    *[Frame(request_count=26)] * 5,
    Frame(request_count=30, duration_ticks=2),
    Frame(keys="2", duration_ticks=2),
    Frame(keys="6 o", duration_ticks=2),
    Frame(keys="4 enter", duration_ticks=2),
    Frame(keys="escape 1 l", duration_ticks=3),
    Frame(keys="escape dollar_sign down enter down enter", duration_ticks=3),
    Frame(keys="a", duration_ticks=3),
)


@asynccontextmanager
async def run_demo_app(screenshot: Screenshot) -> AsyncIterator[DemoDriver]:
    """Run the app headless on the demo sessions, with the size, theme and request count of `screenshot`."""
    with scenarios.create_temporary_paths() as app_paths:
        os.environ["HOME"] = os.path.dirname(app_paths.claude_directory)  # so that the advice shows ~/.claude
        session = scenarios.build_current_sessions(app_paths, NOW)
        scenarios.build_earlier_sessions(app_paths, NOW)
        request_generator = scenarios.generate_turns(session)
        for _ in range(screenshot.request_count):
            next(request_generator)
        if screenshot.has_clients:
            scenarios.build_running_sessions(session, session.at + 25)

        def get_time() -> float:
            return session.at + 25

        worker = SessionWorker(app_paths, SessionSource.create_local(app_paths, session.id), get_time)
        app = LensApp(worker, PaneConfig(screenshot.theme), get_time)
        async with app.run_test(size=screenshot.size) as pilot:
            yield DemoDriver(app, pilot, request_generator)


async def render_screenshot(screenshot: Screenshot) -> str:
    async with run_demo_app(screenshot) as driver:
        return await driver.capture_svg(0, screenshot.keys)


async def render_animation() -> str:
    """Return one SVG with a layer for each frame, which turns opaque at its start time and hides the earlier ones."""
    async with run_demo_app(Screenshot(WIDE_SIZE)) as driver:
        frame_svgs = [await driver.capture_svg(frame.request_count, frame.keys) for frame in ANIMATION_FRAMES]
    total_ticks = sum(frame.duration_ticks for frame in ANIMATION_FRAMES)
    elapsed_ticks = 0
    layers = []
    for index, (frame, svg) in enumerate(zip(ANIMATION_FRAMES, frame_svgs, strict=True)):
        keyframes = f"@keyframes frame{index} {{ {100 * elapsed_ticks / total_ticks:.1f}%, 100% {{ opacity: 1 }} }}"
        opacity = 1 if index == 0 else 0
        style = f"opacity: {opacity}; animation: frame{index} {total_ticks * TICK_SECONDS:g}s step-end infinite"
        layers.append(f'<style>{keyframes}</style><g style="{style}">{svg}</g>')
        elapsed_ticks += frame.duration_ticks
    view_box = re.findall(r'viewBox="[^"]*"', frame_svgs[0])[0]
    return f'<svg {view_box} xmlns="http://www.w3.org/2000/svg">{"".join(layers)}</svg>'


def main() -> None:
    os.environ.pop("NO_COLOR", None)
    os.environ.update(TZ="UTC", TERM="xterm-256color", COLORTERM="truecolor")
    time.tzset()
    output_directory = Path(__file__).parent
    for name, screenshot in SCREENSHOTS.items():
        (output_directory / f"{name}.svg").write_text(asyncio.run(render_screenshot(screenshot)), "utf-8")
    (output_directory / "demo.svg").write_text(asyncio.run(render_animation()), "utf-8")


if __name__ == "__main__":
    main()
