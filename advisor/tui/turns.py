"""The user's side of a conversation: one turn at a time, and approvals, which default to no."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import ClassVar

from rich.table import Table
from textual.app import App
from textual.binding import Binding, BindingType
from textual.widgets import Static

from stoker.advisor.agent import events
from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.slash import is_slash_command
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.capabilities.catalog.tuning import APPLY
from stoker.advisor.capabilities.invoke import Call
from stoker.advisor.tui.chat_log import ChatLog
from stoker.advisor.tui.completion import help_topic, help_view
from stoker.advisor.tui.prompt import Prompt
from stoker.advisor.tui.screens import LISTED_CONVERSATIONS, ResumeScreen, diff_line
from stoker.tools.errors import StokerError


def _description_view(description: str) -> Table:
    """Returns a bullet for each real line, so that a long command cannot wrap into a false one."""
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for line in description.split("\n"):
        table.add_row("•", diff_line(line))
    return table


class Approval(Static, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y,Y", "answer(True)", "Yes"),
        Binding("a", "always", "Always"),
        Binding("n,N,enter,escape", "answer(False)", "No"),
        Binding("tab", "app.focus_prompt", "No, because…"),
    ]

    def __init__(self, description: str) -> None:
        super().__init__(_description_view(description))
        self.always = False
        self.border_title = "Approve this?"
        self.answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.on_blur()

    def action_always(self) -> None:
        # It still takes a y: many a message starts with an a.
        self.always = not self.always
        self.on_focus()

    def action_answer(self, approved: bool) -> None:
        if not self.answer.done():
            self.answer.set_result(approved)

    def on_focus(self) -> None:
        self.border_subtitle = (
            "y: yes, and whenever exactly this is asked in this chat · n: no"
            if self.always
            else "y: yes · a: always · n, Enter, Esc: no · Tab: say why not"
        )

    def on_blur(self) -> None:
        self.always = self.always and self.answer.done()
        self.border_subtitle = "Tab, then y: yes · Enter: no, and send my message · Esc: no"


class Turns:
    def __init__(
        self,
        app: App[None],
        conversation: Conversation,
        log: ChatLog,
        prompt: Prompt,
        on_change: Callable[[], None],
    ) -> None:
        self._app = app
        self._conversation = conversation
        self._log = log
        self._prompt = prompt
        self._on_change = on_change
        # Its waiters go in order: a first message after the replay, feedback after its refusal.
        self._in_order = asyncio.Lock()
        self._cancellations: list[threading.Event] = []
        self._overruled: threading.Event | None = None
        self._always_approved: set[str] = set()
        self.approval: Approval | None = None

    @property
    def busy(self) -> bool:
        return bool(self._cancellations)

    @property
    def stopping(self) -> bool:
        return self.busy and self._cancellations[0].is_set()

    async def replay(self) -> None:
        async with self._in_order:
            await self.show(events.Switched())

    def send(self, text: str) -> None:
        """Starts a turn. It declines a waiting approval, whose turn ends once that is saved."""
        if self.approval:
            self._overruled = self._cancellations[0]
            self.approval.action_answer(False)
        self._start(lambda cancelled: self._answer(text, cancelled))

    def apply(self, run_id: str) -> None:
        self._start(lambda cancelled: self._apply(run_id, cancelled))

    def cancel(self) -> None:
        for cancelled in self._cancellations:
            cancelled.set()
        if self.approval:
            self.approval.action_answer(False)
        if isinstance(self._app.screen, ResumeScreen):
            self._app.screen.dismiss()
        self._on_change()

    async def show(self, event: events.Event) -> None:
        if isinstance(event, events.Switched):
            self._always_approved.clear()
            self._prompt.remember(self._conversation.transcript.messages())
            transcript = self._conversation.transcript
            await self._log.replay([transcript.shown(event) for event in transcript.events])
        else:
            await self._log.show(event)
        if isinstance(event, events.ApprovalAnswered) and self._overruled:
            self._overruled.set()
        if isinstance(event, events.TokensUsed):
            self._on_change()

    async def approve(self, description: str) -> bool:
        if description in self._always_approved:
            return True
        self.approval = card = Approval(description)
        try:
            await self._log.mount(card)
            self._log.anchor()
            self._log.reveal()
            self._on_change()
            if len(self._app.screen_stack) > 1:
                self._app.notify("An approval is waiting. Press q to see it.")
            # A "y" in a message that is being typed must not approve anything.
            if not self._prompt.text:
                card.focus(scroll_visible=False)
            approved = await card.answer
        finally:
            self.approval = None
            self._prompt.focus()
            await card.remove()
            self._log.anchor()
            self._on_change()
        if approved and card.always:
            self._always_approved.add(description)
        return approved

    def _start(self, work: Callable[[threading.Event], Awaitable[None]]) -> None:
        cancelled = threading.Event()

        async def take() -> None:
            async with self._in_order:
                self._log.start_turn()
                if not cancelled.is_set():
                    await work(cancelled)
                await self._log.end_turn()
                # A model's reply streams in while its report is on screen. The other is instant.
                self._log.reveal_turn(from_report=self._conversation.model is None)
            self._cancellations.remove(cancelled)
            self._on_change()

        self._cancellations.append(cancelled)
        self._on_change()
        self._app.run_worker(take())

    async def _answer(self, text: str, cancelled: threading.Event) -> None:
        if (topic := help_topic(text)) is not None:
            await self._log.show_help(help_view(topic))
        elif text == "/resume":
            await self._resume(cancelled)
        elif is_slash_command(text):
            await self._conversation.command(text, self, cancelled)
        else:
            await self._conversation.send(text, self, cancelled)

    async def _resume(self, cancelled: threading.Event) -> None:
        recent = await asyncio.to_thread(Transcript.recent, LISTED_CONVERSATIONS)
        others = [each for each in recent if each.id != self._conversation.transcript.id]
        if not others:
            await self.show(events.Notice("There is no earlier conversation."))
        elif chosen := await self._app.push_screen_wait(ResumeScreen(others)):
            await self._conversation.command(f"/resume {chosen}", self, cancelled)

    async def _apply(self, run_id: str, cancelled: threading.Event) -> None:
        """Asks, then applies a diff: unlike a typed /apply, one key must not change files."""
        try:
            description = Call.parse(APPLY, {"id": run_id}).approval or ""
        except StokerError as error:
            await self.show(events.TurnFailed(str(error)))
            return
        if await self.approve(description):
            await self._conversation.command(f"/apply {run_id}", self, cancelled)
        else:
            await self.show(events.Notice("Declined. No file was changed."))
