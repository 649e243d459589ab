"""The input box, with its history and its menu of completions."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.widgets import Static, TextArea

from stoker.advisor.agent.conversation import MAX_MESSAGE_CHARS
from stoker.advisor.agent.slash import is_slash_command
from stoker.advisor.tui.completion import (
    NOTHING,
    Choice,
    Completions,
    command_completions,
    path_completions,
)

_ROWS = 6
# A network folder may never answer, and keys wait in line behind a Tab.
_LISTING_S = 1
# A burst of letters lists folders once.
_PAUSE_S = 0.05

_ORDERED_KEYS = {
    "enter": "submit",
    "ctrl+j": "new_line",
    "tab": "complete",
    "backspace": "delete_left",
    "up": "cursor_up",
    "down": "cursor_down",
}


class Menu(Static):
    """The list of completions above the input box. The box keeps the keyboard."""

    def __init__(self) -> None:
        super().__init__()
        self.show(NOTHING)

    @property
    def choice(self) -> Choice:
        return self.completions.choices[self._position]

    @property
    def takes_enter(self) -> bool:
        return self.display and (self._position > 0 or not self.completions.is_whole)

    def show(self, completions: Completions) -> None:
        self.completions = completions
        self._position = 0
        self.display = bool(completions.choices)
        if self.display:
            self._draw()

    def move(self, rows: int) -> None:
        self._position = (self._position + rows) % len(self.completions.choices)
        self._draw()

    def _draw(self) -> None:
        choices = self.completions.choices
        first = max(self._position - _ROWS + 1, 0)
        grid = Table.grid(padding=(0, 2))
        for position, choice in enumerate(choices[first : first + _ROWS], first):
            mark, style = (">", "bold reverse") if position == self._position else (" ", "")
            label = Text.assemble(f"{mark} ", (choice.label, style), overflow="fold")
            grid.add_row(label, Text(choice.note, "dim", no_wrap=True, overflow="ellipsis"))
        self.border_title = f"{self._position + 1} of {len(choices)} · Tab takes it · Esc closes"
        self.update(grid)


class Prompt(TextArea):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "submit", "Send"),
        Binding("ctrl+j,shift+enter", "new_line", "New line"),
        Binding("ctrl+d", "delete_or_quit", show=False),
    ]

    def __init__(self, menu: Menu, submit: Callable[[str], Awaitable[None]]) -> None:
        super().__init__(
            compact=True,
            highlight_cursor_line=False,
            placeholder="A command, a symptom, or /help",
        )
        self._menu = menu
        self._submit = submit
        self._sent: list[str] = []
        self._position = 0
        self._draft = ""
        self._listing: asyncio.Task[None] | None = None
        self._offered_at = self.selection

    def remember(self, earlier: list[str]) -> None:
        """Puts messages from other times at the start of the history."""
        earlier = [text for text in earlier if text not in self._sent]
        self._sent[:0] = earlier
        self._position += len(earlier)

    def accept(self, text: str) -> None:
        """Moves what was submitted into the history."""
        if self._sent[-1:] != [text]:
            self._sent.append(text)
        self._position = len(self._sent)
        self.clear()

    async def on_key(self, event: events.Key) -> None:
        # Bindings run out of order with typed characters when keys arrive in a burst, as over SSH.
        action = "close_menu" if event.key == "escape" and self._menu.display else None
        if action := action or _ORDERED_KEYS.get(event.key):
            event.stop()
            event.prevent_default()
            await self.run_action(action)
        elif event.is_printable and event.character:
            event.stop()
            event.prevent_default()
            self.replace(event.character, *self.selection, maintain_selection_offset=False)
            self._offer()

    def action_delete_left(self) -> None:
        super().action_delete_left()
        self._offer()

    def action_close_menu(self) -> None:
        self._stop_listing()
        self._menu.show(NOTHING)

    def _stop_listing(self) -> None:
        if self._listing:
            self._listing.cancel()

    def on_unmount(self) -> None:
        self._stop_listing()

    def on_blur(self) -> None:
        self.action_close_menu()

    def on_text_area_selection_changed(self) -> None:
        if self.selection != self._offered_at:
            self.action_close_menu()

    async def action_submit(self) -> None:
        if self._menu.takes_enter and self._menu_is_current():
            self._take_choice()
        else:
            self.action_close_menu()
            await self._submit(self.text.strip())

    def action_new_line(self) -> None:
        self.insert("\n")

    async def action_delete_or_quit(self) -> None:
        if self.text:
            self.action_delete_right()
        else:
            await self.app.run_action("quit")

    async def action_complete(self) -> None:
        if not self._menu_is_current():
            self.action_close_menu()
            self._offered_at = self.selection
            with suppress(TimeoutError):
                self._menu.show(await asyncio.wait_for(self._paths(asked=True), _LISTING_S))
            is_argument = not self._menu.completions.typed.startswith("@")
            if is_argument and len(self._menu.completions.choices) > 1:
                return
        if self._menu.display:
            self._take_choice()
        else:
            await self.app.run_action("focus_approval")

    def _offer(self) -> None:
        """Opens the menu. Only typing does: a paste or a recalled message is sent as it is."""
        self._offered_at = self.selection
        commands = command_completions(self.text) if self.cursor_at_end_of_text else NOTHING
        if commands.choices or "@" not in self._before_cursor():
            self.action_close_menu()
            self._menu.show(commands)
        else:
            self._stop_listing()
            self._listing = asyncio.create_task(self._offer_paths())

    async def _offer_paths(self) -> None:
        await asyncio.sleep(_PAUSE_S)
        self._menu.show(await self._paths(asked=False))

    async def _paths(self, *, asked: bool) -> Completions:
        line, in_command = self._before_cursor(), is_slash_command(self.text)
        return await asyncio.to_thread(path_completions, line, in_command=in_command, asked=asked)

    def _before_cursor(self) -> str:
        row, column = self.cursor_location
        return self.document[row][:column]

    def _menu_is_current(self) -> bool:
        """Returns whether the menu, which is filled in the background, has kept up with typing."""
        return self._menu.display and self._menu.completions.line == self._before_cursor()

    def _take_choice(self) -> None:
        row, column = self.cursor_location
        start = (row, column - len(self._menu.completions.typed))
        text = self._menu.choice.text
        self.replace(text, start, (row, column), maintain_selection_offset=False)
        self.action_close_menu()
        self._offer()

    def action_cursor_up(self, select: bool = False) -> None:
        if self._menu.display:
            self._menu.move(-1)
        elif select or not self.navigator.is_first_wrapped_line(self.cursor_location):
            super().action_cursor_up(select)
        elif self._position > 0:
            if self._position == len(self._sent):
                self._draft = self.text
            self._recall(self._position - 1)

    def action_cursor_down(self, select: bool = False) -> None:
        if self._menu.display:
            self._menu.move(1)
        elif select or not self.navigator.is_last_wrapped_line(self.cursor_location):
            super().action_cursor_down(select)
        elif self._position < len(self._sent):
            self._recall(self._position + 1)

    def _recall(self, position: int) -> None:
        self._position = position
        self.text = safe_input([*self._sent, self._draft][position])
        self.move_cursor(self.document.end)

    def on_paste(self, event: events.Paste) -> None:
        # This runs before the TextArea's own handler, which inserts the text.
        event.stop()
        if len(self.text) + len(event.text) > MAX_MESSAGE_CHARS:
            event.prevent_default()
            self.notify("That paste is too long. Save it to a file, and attach it with @path.")
        else:
            event.text = safe_input(event.text)


def safe_input(text: str) -> str:
    """Removes the escape sequences of a pasted log, which a TextArea passes to the terminal."""
    text = re.sub(r"\r\n?", "\n", re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text))
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)
