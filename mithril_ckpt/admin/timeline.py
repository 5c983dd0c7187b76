"""A run's timeline as SVG: the step over time, and under it what the time went to. Pure."""

import math
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, tostring

from mithril_ckpt.admin.goodput import DEDUCTIONS, KINDS, GoodputAccount
from mithril_ckpt.admin.wording import LABELS, duration, moment, spelled_out

_WIDTH, _HEIGHT = 960, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 930, 104, 300
_BAND_TOP, _BAND_HEIGHT = 312, 22
_INK, _FAINT, _GRID, _ALARM = "#1f2430", "#667085", "#e4e7ec", "#c0392b"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {
    "training": "#009e73",
    "replay": "#e69f00",
    "restart": "#d55e00",
    "restore": "#56b4e9",
    "replica_recovery": "#cc79a7",
    "paused": "#d0d5dd",
}
_CHAR_WIDTH = 7
_TITLE_CHARS = 84


def draw(account: GoodputAccount, title: str) -> str:
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    svg.attrib |= {"width": str(_WIDTH), "height": str(_HEIGHT), "font-size": "12"}
    svg.set("font-family", "Helvetica, Arial, DejaVu Sans, sans-serif")
    title = spelled_out(title)
    _add(svg, "title", f"Timeline of {title}")
    _add(svg, "rect", width=_WIDTH, height=_HEIGHT, fill="white")
    short = title if len(title) <= _TITLE_CHARS else "…" + title[1 - _TITLE_CHARS :]
    _add(svg, "text", short, x=_LEFT, y=32, fill=_INK, font_size=16, font_weight="bold")
    _add(svg, "text", headline(account), x=_LEFT, y=54, fill=_FAINT, font_size=13)
    chart = _Chart(svg, account)
    chart.axes()
    chart.band()
    chart.interruptions()
    chart.curves()
    chart.legend()
    return tostring(svg, encoding="unicode") + "\n"


def headline(account: GoodputAccount) -> str:
    count = len(account.interruptions)
    goodput = "unknown" if account.goodput is None else f"{account.goodput:.1%}"
    interruptions = f"{count or 'no'} interruption{'s' * (count != 1)}"
    text = f"Goodput {goodput} over {duration(account.wall_s)}; {interruptions}"
    return f"{text}, one every {duration(account.mtbi_s)}" if account.mtbi_s else text


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(parent, tag)
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), f"{value:.2f}" if isinstance(value, float) else str(value))
    element.text = text
    return element


def _round_interval(extent: float, parts: int) -> float:
    power = 10.0 ** math.floor(math.log10(extent / parts))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * parts >= extent * 0.999)


class _Chart:
    def __init__(self, svg: Element, account: GoodputAccount) -> None:
        self._svg, self._account = svg, account
        self._extent_s = max(account.end_s - account.start_s, 1e-3)
        steps = [step for curve in account.curves for _, step in curve]
        self._step_interval = max(1, int(_round_interval(max(1, max(steps) - min(steps)), 5)))
        self._lowest = min(steps) - min(steps) % self._step_interval
        self._highest = max(max(steps) + -max(steps) % self._step_interval, self._lowest + 1)

    def axes(self) -> None:
        svg = self._svg
        for step in range(self._lowest, self._highest + 1, self._step_interval):
            y = self._y(step)
            _add(svg, "line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, stroke=_GRID)
            _add(svg, "text", f"{step:,}", x=_LEFT - 8, y=y + 4, fill=_FAINT, text_anchor="end")
        _add(svg, "text", "Step", x=_LEFT - 8, y=_TOP - 16, fill=_INK, text_anchor="end")
        units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
        unit, unit_s = next(((u, s) for u, s in units if self._extent_s >= 3 * s), ("seconds", 1))
        interval, base = _round_interval(self._extent_s / unit_s, 10), _BAND_TOP + _BAND_HEIGHT
        for index in range(int(self._extent_s / unit_s / interval) + 1):
            x = self._x(self._account.start_s + index * interval * unit_s)
            _add(svg, "line", x1=x, x2=x, y1=base, y2=base + 5, stroke=_FAINT)
            _add(svg, "text", f"{index * interval:g}", x=x, y=base + 18, fill=_FAINT, text_anchor="middle")
        caption = f"{unit.capitalize()} since {moment(self._account.start_s)} UTC"
        _add(svg, "text", caption, x=(_LEFT + _RIGHT) / 2, y=base + 38, fill=_INK, text_anchor="middle")

    def band(self) -> None:
        """At true width, so that the colours keep their shares however many spans there are."""
        for kind in KINDS:
            edges = [(self._x(s.start_s), self._x(s.end_s)) for s in self._account.spans if s.kind == kind]
            if edges:
                path = "".join(f"M{a:.2f} {_BAND_TOP}H{b:.2f}v{_BAND_HEIGHT}H{a:.2f}z" for a, b in edges)
                _add(_add(self._svg, "path", d=path, fill=_COLOURS[kind]), "title", LABELS[kind])

    def interruptions(self) -> None:
        """One mark for each column of pixels, named where there is room. Hovering tells the rest."""
        columns = defaultdict(list)
        for each in self._account.interruptions:
            columns[round(self._x(each.at_s))].append(each)
        crowded, free_x = len(columns) > 40, [0.0, 0.0]
        for x, here in sorted(columns.items()):
            group = _add(self._svg, "g")
            lines = (f"{moment(i.at_s)} {i.cause}: {i.detail}; lost {duration(i.lost_s)}" for i in here[:5])
            _add(group, "title", "\n".join(map(spelled_out, lines)))
            if crowded:
                _add(group, "line", x1=x, x2=x, y1=_TOP - 14, y2=_TOP - 6, stroke=_ALARM, stroke_opacity=0.6)
                continue
            _add(group, "line", x1=x, x2=x, y1=_TOP - 6, y2=_BAND_TOP, stroke=_ALARM, stroke_dasharray="3 3")
            label = here[0].cause if len(here) == 1 else f"{len(here)} interruptions"
            half = len(label) * _CHAR_WIDTH / 2
            centre = min(max(x, _LEFT + half), _WIDTH - half)
            row = next((row for row in (0, 1) if free_x[row] <= centre - half), None)
            if row is not None:
                free_x[row] = centre + half + 4
                y = _TOP - 11 - 14 * row
                _add(group, "text", label, x=centre, y=y, fill=_ALARM, text_anchor="middle")
        if crowded:
            _add(self._svg, "text", "Interruptions", x=_RIGHT, y=_TOP - 20, fill=_ALARM, text_anchor="end")

    def curves(self) -> None:
        for curve in self._account.curves:
            points = dict.fromkeys(f"{self._x(at_s):.1f},{self._y(step):.1f}" for at_s, step in curve)
            _add(self._svg, "polyline", points=" ".join(points), fill="none", stroke=_INK, stroke_width=1.75)

    def legend(self) -> None:
        account, y = self._account, _HEIGHT - 44
        shown = [name for name in (*KINDS, *DEDUCTIONS) if account.seconds[name] > 0]
        for index, name in enumerate(shown):
            x, seconds = _LEFT + index * min(150, (_WIDTH - _LEFT) // len(shown)), account.seconds[name]
            # Deductions have no colour: they lie within the training and replay spans.
            if name in _COLOURS:
                _add(self._svg, "rect", x=x, y=y, width=12, height=12, fill=_COLOURS[name])
            left = x + 17 * (name in _COLOURS)
            _add(self._svg, "text", LABELS[name], x=left, y=y + 10, fill=_INK)
            share = "" if account.share(name) is None else f", {account.share(name):.1%}"
            _add(self._svg, "text", duration(seconds) + share, x=left, y=y + 26, fill=_FAINT)

    def _x(self, at_s: float) -> float:
        return _LEFT + (at_s - self._account.start_s) / self._extent_s * (_RIGHT - _LEFT)

    def _y(self, step: int) -> float:
        return _BOTTOM - (step - self._lowest) / (self._highest - self._lowest) * (_BOTTOM - _TOP)
