"""The chat's screen and keys, and running it on a terminal."""

import asyncio
import contextlib
import os
import signal
import time
from contextlib import suppress
from types import FrameType
from typing import ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Footer

from stoker.advisor.agent.conversation import Conversation
from stoker.advisor.agent.events import ReplyText, ToolFinished
from stoker.advisor.agent.transcript import Transcript
from stoker.advisor.report.schema import Report
from stoker.advisor.report.text import printable
from stoker.advisor.tui.chat_log import ChatLog
from stoker.advisor.tui.prompt import Menu, Prompt
from stoker.advisor.tui.screens import PlanScreen
from stoker.advisor.tui.tool_card import ToolCard
from stoker.advisor.tui.turns import Approval, Turns

SECOND_PRESS_S = 2
_REMARK_S = 4
_SCREEN_COMMANDS = {"/exit": "quit", "/quit": "quit", "/plan": "plan", "/copy": "copy"}


class ChatApp(App[None]):
    TITLE = "Stoker"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", "Cancel"),
        Binding("ctrl+o", "details", "Report"),
        Binding("ctrl+p", "plan", "Plan"),
        Binding("ctrl+g", "apply", "Apply the best"),
        Binding("ctrl+y", "copy", show=False, priority=True),
        Binding("pageup", "page(-1)", show=False, priority=True),
        Binding("pagedown", "page(1)", show=False, priority=True),
        Binding("ctrl+c", "interrupt", show=False, priority=True),
        Binding("ctrl+q", "quit", "Quit", priority=True),
    ]

    def __init__(self, conversation: Conversation, *, pick: bool = False) -> None:
        """`pick` starts with the list of earlier conversations."""
        # With ANSI colors, NO_COLOR gives the terminal's own foreground, not shades of grey.
        no_color = "NO_COLOR" in os.environ
        super().__init__(ansi_color=no_color or None)
        if no_color:
            self.theme = "ansi-dark"
        self.animation_level = "none"  # each frame of one would cross the network
        self.conversation = conversation
        self._chat_log = ChatLog()
        self._menu = Menu()
        self._prompt = Prompt(self._menu, self._submit)
        self._turns = Turns(self, conversation, self._chat_log, self._prompt, self._on_change)
        self._pick = pick
        self._remark = ""
        self._quitting = False
        self._interrupted_s = float("-inf")

    @property
    def busy(self) -> bool:
        return self._turns.busy

    def compose(self) -> ComposeResult:
        yield from (self._chat_log, self._menu, self._prompt, Footer())

    def on_mount(self) -> None:
        self._prompt.focus()
        for position in ("scroll_y", "virtual_size"):
            self.watch(self._chat_log, position, self._on_scrolled)
        self.run_worker(self._start())

    async def _start(self) -> None:
        await self._turns.replay()
        if self._pick:
            self._turns.send("/resume")
        # What fails here fails again when it is asked for, and is explained then.
        with contextlib.suppress(Exception):
            for transcript in await asyncio.to_thread(Transcript.recent):
                self._prompt.remember(transcript.messages())
        with contextlib.suppress(Exception):
            await self.conversation.load_advisor()

    async def on_event(self, event: events.Event) -> None:
        # Typing goes to the input box. Here, before keys are handed on, none can overtake another.
        if self._is_typing(event) and isinstance(self.focused, ToolCard | Approval):
            self.action_focus_prompt()
        await super().on_event(event)

    def _is_typing(self, event: events.Event) -> bool:
        if isinstance(event, events.Key):
            return event.is_printable and event.key not in self.active_bindings
        return isinstance(event, events.Paste)

    async def _submit(self, text: str) -> None:
        if action := _SCREEN_COMMANDS.get(text.partition(" ")[0]):
            self._prompt.accept(text)
            await self.run_action(action)
        elif self._turns.approval and not text:
            self._turns.approval.action_answer(False)
        elif text and self.busy and not self._turns.approval:
            self._say("Still working. Esc cancels; your message stays here.")
        elif text:
            self._prompt.accept(text)
            self._turns.send(text)

    def action_focus_prompt(self) -> None:
        self.screen.set_focus(self._prompt)

    def action_focus_approval(self) -> None:
        if self._turns.approval:
            self.screen.set_focus(self._turns.approval, scroll_visible=False)

    def action_cancel(self) -> None:
        if isinstance(self.focused, ToolCard) and not self.busy:
            self.action_focus_prompt()
        elif self._turns.approval:
            self._turns.approval.action_answer(False)
        else:
            self._turns.cancel()

    def action_interrupt(self) -> None:
        if selected := self.screen.get_selected_text() or self._prompt.selected_text:
            self.copy_to_clipboard(selected)
            self.screen.clear_selection()
            self._prompt.move_cursor(self._prompt.cursor_location)
        elif self.busy:
            self._turns.cancel()
        elif isinstance(self.screen, PlanScreen):
            self.screen.dismiss(False)
        elif self._prompt.text:
            self._prompt.clear()
        elif time.monotonic() - self._interrupted_s < SECOND_PRESS_S:
            self.exit()
        else:
            self._interrupted_s = time.monotonic()
            self._say("Press Ctrl+C again to quit.", SECOND_PRESS_S)

    async def action_quit(self) -> None:
        self._quitting = True
        self._turns.cancel()

    def action_page(self, pages: int) -> None:
        page = self.focused if self.screen.is_modal and self.focused else self._chat_log
        page.scroll_relative(y=pages * max(page.size.height - 2, 1), animate=False, immediate=True)

    def action_details(self) -> None:
        if cards := self._cards():
            cards[-1].action_details()
        else:
            self._say("There is no report yet.")

    def action_plan(self) -> None:
        planned = [run for run in self.conversation.transcript.measurements() if run.plan]
        if not planned:
            self._say("There is no plan yet. Measure a job first.")
            return
        winner = self.conversation.transcript.winner() if planned[-1].proof else None
        report = winner or planned[-1]
        self.push_screen(PlanScreen(report), lambda wanted: self._apply(report) if wanted else None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "apply" or self.conversation.transcript.winner() is not None

    def action_apply(self) -> None:
        if winner := self.conversation.transcript.winner():
            self._apply(winner)

    def _apply(self, report: Report) -> None:
        if self.busy:
            self._say("Still working. Apply it when this turn has ended.")
        elif report.id:
            self._turns.apply(report.id)

    def action_copy(self) -> None:
        if isinstance(self.focused, ToolCard) and self.focused.report:
            self._copy_report(self.focused.report)
            return
        for event in reversed(self.conversation.transcript.events):
            match event:
                case ReplyText(text):
                    self.copy_to_clipboard(printable(text.strip()))
                    self._say("Copied the last reply.")
                    return
                case ToolFinished(report, drawn=True):
                    self._copy_report(self.conversation.transcript.constrained(report))
                    return
        self._say("There is nothing to copy yet.")

    def _copy_report(self, report: Report) -> None:
        from stoker.advisor.views.export import report_markdown

        self.copy_to_clipboard(report_markdown(report).decode())
        self._say("Copied the report, as Markdown.")

    def _cards(self) -> list[ToolCard]:
        """Returns the card that has the focus, or else all cards with a report."""
        cards = self._chat_log.cards()
        return [card for card in cards if card.has_focus] or cards

    def _on_scrolled(self) -> None:
        self.call_after_refresh(self._show_status)

    def _on_change(self) -> None:
        self.refresh_bindings()
        self._say("")
        if self._quitting and not self.busy:
            self.exit()

    def _say(self, remark: str, seconds: float = _REMARK_S) -> None:
        self._remark = remark
        self._show_status()
        if remark:
            self.set_timer(seconds, lambda: self._say("") if self._remark == remark else None)

    def _show_status(self) -> None:
        model = self.conversation.model
        advisor = printable(f"{model.name[-30:]} at {model.host}") if model else "built-in advisor"
        if self._turns.stopping:
            state = "stopping…"
        elif self._turns.approval:
            state = "waiting for your answer"
        elif self.busy:
            state = "working…"
        else:
            state = "ready"
        if below := self._chat_log.below():
            state += f" · PgDn: {below}"
        tokens = self.conversation.transcript.tokens()
        self._prompt.border_title = Content(self._remark or f"Stoker · {advisor} · {state}")
        self._prompt.border_subtitle = tokens.notice.rstrip(".") if tokens else ""


def run_chat(conversation: Conversation, *, pick: bool = False) -> int:
    """Runs the chat on a real terminal, and leaves no job behind however it ends."""
    # An empty NO_COLOR means nothing, but Textual takes it as set.
    if os.environ.get("NO_COLOR") == "":
        del os.environ["NO_COLOR"]
    app = ChatApp(conversation, pick=pick)

    def on_hangup(number: int, _: FrameType | None) -> None:
        # Textual blocks when it draws on a terminal that is gone, so it cannot shut itself down.
        signal.signal(number, signal.SIG_IGN)
        app.conversation.stop_and_wait()
        os._exit(128 + number)

    def on_terminate(number: int, _: FrameType | None) -> None:
        app.call_later(app.action_quit)

    signal.signal(signal.SIGHUP, on_hangup)
    signal.signal(signal.SIGTERM, on_terminate)
    try:
        app.run()
    finally:
        app.conversation.stop_and_wait()
    # The screen is gone by now, and all that was on it.
    if conversation.transcript.messages():
        with suppress(OSError):  # and so may the terminal be
            print(f"To reopen this conversation: stoker --resume {conversation.transcript.id}")
    return app.return_code or 0
