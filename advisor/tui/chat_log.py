"""Draws a conversation's events, live or from a transcript."""

from markdown_it import MarkdownIt
from rich.console import RenderableType
from rich.text import Text
from textual.containers import VerticalScroll
from textual.widget import Widget
from textual.widgets import Markdown, Static
from textual.widgets.markdown import MarkdownStream

from stoker.advisor.agent import events
from stoker.advisor.report.text import printable
from stoker.advisor.tui.completion import WELCOME
from stoker.advisor.tui.tool_card import ToolCard
from stoker.advisor.units import counted

_MAX_ECHOED_LINES = 8
_MAX_ECHOED_CHARS = 1500
# Each reply takes a moment to draw.
_REPLAYED_TURNS = 20


class ChatLog(VerticalScroll, can_focus=False):
    def __init__(self) -> None:
        super().__init__()
        self._reply: MarkdownStream | None = None
        self._card: ToolCard | None = None
        self._turn_start = 0
        # The first and the last entry of what is to be read.
        self._to_reveal: tuple[Widget, Widget] | None = None

    async def replay(self, earlier: list[events.Event]) -> None:
        await self.end_turn()
        await self.remove_children()
        self.start_turn()
        await self._line(WELCOME, "notice")
        starts = [at for at, event in enumerate(earlier) if isinstance(event, events.UserSaid)]
        if (hidden := len(starts) - _REPLAYED_TURNS) > 0:
            earlier = earlier[starts[hidden] :]
            await self._line(f"{counted(hidden, 'turn')} not shown. /export has them.", "notice")
        for event in earlier:
            await self.show(event)
        await self.end_turn()

    async def show(self, event: events.Event) -> None:
        if not isinstance(event, events.ReplyText):
            await self._end_reply()
        match event:
            case events.ReplyText(text):
                await self._extend_reply(text)
            case events.UserSaid(text):
                await self.end_turn()
                await self._line(_shortened(text), "user")
            case events.Attached() | events.ApprovalAnswered():
                await self._line(event.notice, "notice")
            case events.ToolStarted(title):
                self._card = ToolCard(title)
                await self.mount(self._card)
            case events.ToolProgress() if self._card:
                await self._card.advance(event)
            case events.ToolFinished() if self._card:
                self._card.finish(event)
            case events.ToolFailed(reason) if self._card:
                self._card.fail(reason)
            case events.UnsupportedFigures() | events.UnknownGuides():
                await self._line(event.warning, "warning")
            case events.Notice(text):
                await self._line(text, "notice")
            case events.TurnFailed(reason):
                await self._line(f"Failed: {reason}", "error")

    def start_turn(self) -> None:
        self._turn_start = len(self.children)
        self.anchor()

    async def end_turn(self) -> None:
        await self._end_reply()
        if self._card and self._card.running:
            self._card.end("✗", "Did not finish.")
        self._card = None

    async def show_help(self, content: RenderableType) -> None:
        await self.mount(Static(content))

    def below(self) -> str | None:
        """Names what lies under the screen's edge, so that a reply's warning is not missed."""
        if not (self.children and 0 <= self.scroll_y < self.max_scroll_y):
            return None
        return "a warning" if self.children[-1].classes & {"warning", "error"} else "more"

    def cards(self) -> list[ToolCard]:
        """Returns the cards that show a report."""
        return [card for card in self.query_children(ToolCard) if card.report]

    def reveal(self, entry: Widget | None = None) -> None:
        """Scrolls a tall entry to its top, since a report or a reply leads with what matters."""
        self._to_reveal = (entry or self.children[-1], self.children[-1])
        self.call_after_refresh(self._reveal)

    def reveal_turn(self, *, from_report: bool) -> None:
        entries = self.children[self._turn_start :]
        cards = [card for card in self.cards() if card in entries]
        replies = [entry for entry in entries if isinstance(entry, Markdown | ToolCard)]
        if leading := cards if from_report and cards else replies or entries:
            self.reveal(leading[-1])

    def watch_virtual_size(self) -> None:
        # Markdown reaches its full height some frames after its last fragment.
        self.call_after_refresh(self._reveal)

    def _reveal(self) -> None:
        if self._to_reveal is None:
            return
        first, last = self._to_reveal
        top = first.virtual_region.y
        if last in self.children[-1:] and last.virtual_region.bottom - top > self.size.height:
            self._to_reveal = None
            self.scroll_to(y=top, animate=False)

    async def _line(self, text: str, kind: str) -> None:
        await self.mount(Static(Text(printable(text)), classes=kind))

    async def _extend_reply(self, text: str) -> None:
        if self._reply is None:
            markdown = Markdown(parser_factory=_parser, open_links=False)
            await self.mount(markdown)
            self._reply = Markdown.get_stream(markdown)
        await self._reply.write(printable(text))

    async def _end_reply(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            await reply.stop()


def _parser() -> MarkdownIt:
    # A link would hide its address, and an entity could spell a control character.
    return MarkdownIt("gfm-like", {"html": False}).disable(["link", "image", "linkify", "entity"])


def _shortened(text: str) -> str:
    shown = "\n".join(text.split("\n")[:_MAX_ECHOED_LINES])[:_MAX_ECHOED_CHARS]
    hidden_chars = len(text) - len(shown)
    return f"{shown}\n… and {hidden_chars:,} more characters" if hidden_chars else text
