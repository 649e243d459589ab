"""The screen of `stoker live`."""

import asyncio
import time
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.widgets import Footer, Static

from stoker.advisor.capabilities.catalog.platform import LiveArguments
from stoker.advisor.capabilities.handlers.live import LiveJob
from stoker.advisor.redaction import redacted
from stoker.advisor.report.schema import Report
from stoker.advisor.views import live
from stoker.advisor.views.terminal import Folded, draw

_LEAST_GAP_S = 1.0
# A login node is shared, so reading a large job takes at most this share of a core.
_MOST_READING_SHARE = 0.2


class LiveApp(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = "#job { padding: 0 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [("q,escape,ctrl+c", "quit", "Quit; the job runs on")]

    def __init__(self, job: LiveJob) -> None:
        super().__init__()
        self._job = job
        self._report = Report(command="live", summary="Reading the recordings.")

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(id="job")
        yield Footer()

    def on_mount(self) -> None:
        self.run_worker(self._keep_looking())

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    async def _keep_looking(self) -> None:
        while True:
            began_s = time.monotonic()
            self._report = redacted(await asyncio.to_thread(self._job.look))
            self._draw()
            spent_s = time.monotonic() - began_s
            await asyncio.sleep(max(_LEAST_GAP_S, spent_s / _MOST_READING_SHARE))

    def _draw(self) -> None:
        for view in self.query(Static).filter("#job"):  # none while the screen closes
            view.update(Folded(draw(live.blocks(self._report, self.size.width))))


def follow(arguments: LiveArguments) -> None:
    LiveApp(LiveJob(arguments.path)).run()
