"""A report on a card: its headline, what fits a small screen, or all of it."""

from rich.console import Group, RenderableType

from stoker.advisor.report.schema import Report
from stoker.advisor.tui.charts import history_views, use_view
from stoker.advisor.views import brief
from stoker.advisor.views.blocks import Headline
from stoker.advisor.views.export import report_view
from stoker.advisor.views.terminal import Folded, draw, spaced

# With its title, meters and hint, a card then fits a screen of 80x24.
_CARD_LINES = 15
_LISTED_FIXES = 3


def has_digest(report: Report) -> bool:
    """A list, a comparison or a guide is an answer as it stands."""
    return bool(report.breakdown or report.plan)


def headline(report: Report) -> RenderableType:
    return Folded(draw([Headline(report.verdict, report.summary or "")]))


def digest_view(report: Report) -> RenderableType:
    short = Folded(draw([brief.card(report, _CARD_LINES, _LISTED_FIXES)]))
    return Group(short, *filter(None, [use_view(report)]))


def whole_view(report: Report) -> RenderableType:
    return spaced([report_view(report), use_view(report), *history_views(report)])
