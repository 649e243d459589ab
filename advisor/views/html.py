"""Draws blocks as one HTML page that loads nothing and runs nothing."""

from base64 import b64encode
from collections.abc import Iterable
from importlib.resources import files
from xml.etree.ElementTree import Element, SubElement, tostring

from stoker.advisor.report.text import printable
from stoker.advisor.views.blocks import (
    Appendix,
    Bars,
    Block,
    Breakdown,
    Code,
    Entries,
    Notes,
    OnPage,
    Pictures,
    Series,
    Shares,
    Table,
    in_files,
)

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LABELLED_SHARE = 0.05
_LEAST_COLUMNS = 30


def page(title: str, blocks: Iterable[Block]) -> bytes:
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    _add(head, "title", title)
    SubElement(head, "style").text = files(__package__).joinpath("page.css").read_text()
    _add(body, "h1", title)
    for block in in_files(blocks):
        section = SubElement(body, "section")
        _add(section, "h2", block.title)
        _draw(section, block)
    return f"<!doctype html>\n{tostring(root, 'unicode', method='html')}\n".encode()


def _add(parent: Element, tag: str, text: str = "", kind: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {"class": kind} if kind else {}, **attributes)
    element.text = printable(text)
    return element


def _draw(section: Element, block: OnPage) -> None:
    match block:
        case Notes(bulleted=True):
            items = _add(section, "ul")
            for line in block.lines:
                _add(items, "li", line)
        case Notes():
            for line in block.lines:
                _add(section, "p", line)
        case Table():
            table = _add(section, "table")
            for tag, cells in [("th", block.header), *(("td", row) for row in block.rows)]:
                if any(cells):
                    row = _add(table, "tr")
                    for cell in cells:
                        _add(row, tag, cell)
        case Code():
            code = _add(section, "pre")
            marks = {"+": "added", "-": "removed"} if block.language == "diff" else {}
            for line in block.text.splitlines():
                _add(code, "span", f"{line}\n", marks.get(line[:1], ""))
        case Entries():
            items = _add(section, "ol")
            for entry in block.entries:
                item = _add(items, "li")
                for part in entry.as_parts():
                    _draw(item, part)
        case Breakdown():
            for chart_or_table in block.as_parts():
                _draw(section, chart_or_table)
        case Appendix():
            for label, text in block.texts:
                folded = _add(section, "details")
                _add(folded, "summary", label)
                _add(folded, "pre", text)
        case Pictures():
            for label, png in block.images:
                figure = _add(section, "figure")
                _add(
                    figure, "img", src=f"data:image/png;base64,{b64encode(png).decode()}", alt=label
                )
                _add(figure, "figcaption", label)
        case Bars():
            _draw_bars(section, block)
        case Shares():
            _draw_shares(section, block)
        case Series():
            _draw_series(section, block)


def _draw_bars(section: Element, bars: Bars) -> None:
    chart = _add(section, "div", kind="chart bars")
    longest = max((bar.value for bar in bars.bars), default=0) or 1
    for bar in bars.bars:
        _add(chart, "span", bar.label)
        kind = "compute" if bar.highlighted else "plain"
        _add(_add(chart, "div", kind="track"), "div", "", kind, style=_width(bar.value / longest))
        _add(chart, "span", bar.text)


def _draw_shares(section: Element, shares: Shares) -> None:
    chart = _add(section, "div", kind="chart")
    for label, row in shares.rows:
        _add(chart, "span", label)
        track = _add(chart, "div", kind="track")
        for group, share in row.items():
            text = f"{share:.0%}" if share >= _LABELLED_SHARE else ""
            _add(track, "div", text, group, style=_width(share), title=f"{group} {share:.1%}")
    _draw_legend(section, {group: group for group in shares.rows[0][1]})


def _draw_series(section: Element, series: Series) -> None:
    measured = {number: column for number, column in enumerate(series.columns) if column}
    top = 100 if series.unit == "%" else max(whole for whole, _ in measured.values()) or 1
    _add(section, "div", f"{top:.4g} {series.unit}", "axis")
    box = f"0 0 {max(len(series.columns), _LEAST_COLUMNS)} 1"
    chart = _add(section, "svg", viewBox=box, preserveAspectRatio="none", role="img")
    for number, (whole, lost) in measured.items():
        for kind, value in (("plain", whole), ("input", lost)):
            place = {"x": str(number), "y": f"{1 - value / top:.4f}"}
            column = _add(
                chart, "rect", "", kind, width=".85", height=f"{value / top:.4f}", **place
            )
            _add(column, "title", f"{value:.4g} {series.unit}")
    whole_name, lost_name = series.legend
    _draw_legend(section, {"plain": whole_name, **({"input": lost_name} if lost_name else {})})


def _draw_legend(section: Element, names: dict[str, str]) -> None:
    legend = _add(section, "div", kind="legend")
    for kind, name in names.items():
        _add(legend, "i", kind=kind)
        _add(legend, "span", name)


def _width(share: float) -> str:
    return f"width:{100 * share:.2f}%"
