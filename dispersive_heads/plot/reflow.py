"""Lay a figure out for a given width: titles wrap, panels stack, and the legend moves below."""

import copy
import math
import textwrap
from dataclasses import dataclass
from typing import Any

from dispersive_heads.plot.style import FONT_SIZE, PANEL_TITLE

Json = dict[str, Any]

SIDE_BY_SIDE_FROM = 800
"""The least width, in pixels, at which a figure's panels stay in one row."""
SMALL_TYPE_BELOW, SMALL_FONT_SIZE = 450, 11
LEAST_MARK = 4.5
# The rest are in units of the font's size.
LETTER_WIDTH, LINE_HEIGHT = 0.52, 1.35
AXIS_ROOM, COLOUR_BAR_ROOM, LEGEND_SYMBOL_ROOM, LEGEND_ROW = 4.4, 5.0, 4.0, 1.7
MAP_AXIS_ROOM, STACKED_HEIGHT, LABELLED_ROW = 3.3, 14, 1.7


@dataclass(frozen=True)
class Reflowed:
    layout: Json
    traces: list[Json]
    """For each trace, the attributes that replace its own."""


@dataclass(frozen=True)
class _Type:
    size: int

    def wrap(self, text: str, pixels: float) -> str:
        letters = max(10, int(pixels / (LETTER_WIDTH * self.size)))
        parts = (textwrap.wrap(part, letters, break_long_words=False) for part in text.split("<br>"))
        return "<br>".join(line for part in parts for line in part)

    def height(self, text: str) -> float:
        return (text.count("<br>") + 1) * LINE_HEIGHT * self.size if text else 0


def reflowed(figure: Json, width: int) -> Reflowed:
    """`figure` is the `to_dict()` of one that `style.figure` began, with any panels in one row."""
    layout, data = copy.deepcopy(figure["layout"]), figure["data"]
    font = _Type(SMALL_FONT_SIZE if width < SMALL_TYPE_BELOW else FONT_SIZE)
    titles = [each for each in layout.get("annotations", []) if each.get("name") == PANEL_TITLE]
    suffixes = ["", *map(str, range(2, len(titles) + 1))]
    panels = [(layout.setdefault(f"xaxis{end}", {}), layout.setdefault(f"yaxis{end}", {})) for end in suffixes]
    stacked = len(panels) > 1 and width < SIDE_BY_SIDE_FROM

    left = font.size * (MAP_AXIS_ROOM if _is_map(layout) else AXIS_ROOM)
    right = font.size * (COLOUR_BAR_ROOM if any("colorbar" in trace for trace in data) else 1.5)
    shares = [1 if stacked else _share(x) for x, _ in panels]
    panel_width = (width - left - right) * min(shares)
    heights = [_panel_height(layout, y, panel_width, font, stacked) for _, y in panels]
    for (x, y), height in zip(panels, heights, strict=True):
        if stacked and "matches" in y:  # it can no longer read its neighbour's labels
            y.update({name: panels[0][1][name] for name in ("title",) if name in panels[0][1]}, showticklabels=True)
        _wrap_title(x, _room_beside_labels(y, panel_width, font) + font.size, font)
        _wrap_title(y, height + 2 * font.size, font)
    for title, (_, y) in zip(titles, panels, strict=False):
        title.update(text=font.wrap(title["text"], _room_beside_labels(y, panel_width, font)), font={"size": font.size})

    above = max((font.height(title["text"]) for title in titles), default=0)
    below = 2.8 * font.size + max(font.height(x.get("title", {}).get("text", "")) for x, _ in panels)
    plot_height = _stack(panels, titles, heights, below + above + font.size) if stacked else max(heights)
    top = _place_title(layout, width, font) + above + font.size
    bottom = below + _place_legend(layout, data, width, font)
    layout |= {"width": width, "height": round(top + plot_height + bottom), "sliders": [], "updatemenus": []}
    layout |= {"margin": {"l": left, "r": right, "t": top, "b": bottom}, "font": {"size": font.size}}

    cell = (
        min(panel_width / layout["meta"]["grid"][0], heights[0] / layout["meta"]["grid"][1]) if _is_map(layout) else 0
    )
    return Reflowed(layout, [_trace_changes(trace, layout, cell, stacked) for trace in data])


def _share(axis: Json) -> float:
    start, end = axis.get("domain", (0, 1))
    return end - start


def _is_map(layout: Json) -> bool:
    return "grid" in layout.get("meta", {})


def _row_labels(y: Json) -> list[str]:
    """The labels of an axis that names its rows."""
    labels = y["ticktext"] if "ticktext" in y else y.get("categoryarray", [])
    return [] if y.get("type") == "log" else [str(each) for each in labels]


def _room_beside_labels(y: Json, panel_width: float, font: _Type) -> float:
    longest = max(map(len, _row_labels(y)), default=0) * LETTER_WIDTH * font.size
    return panel_width - max(0, longest - AXIS_ROOM * font.size)


def _panel_height(layout: Json, y: Json, panel_width: float, font: _Type, stacked: bool) -> float:
    meta, designed = layout.get("meta", {}), layout.get("height", 450) - 150
    if _is_map(layout):
        layers, heads = meta["grid"]
        return max(6 * font.size, heads * min(meta["cell"], 1.8 * panel_width / layers))
    if meta.get("square"):
        return min(panel_width, designed)
    if meta.get("keep_height"):
        return designed
    usual = STACKED_HEIGHT * font.size if stacked else min(designed, 0.8 * max(panel_width, 200))
    return max(usual, len(_row_labels(y)) * LABELLED_ROW * font.size)


def _wrap_title(axis: Json, pixels: float, font: _Type) -> None:
    if text := axis.get("title", {}).get("text"):
        axis["title"] = {"standoff": 8} | axis["title"] | {"text": font.wrap(text, pixels)}
        axis["title"]["font"] = axis["title"].get("font", {}) | {"size": font.size}


def _stack(panels: list[tuple[Json, Json]], titles: list[Json], heights: list[float], gap: float) -> float:
    """Put the panels one below another, and return their height in all."""
    whole = sum(heights) + gap * (len(panels) - 1)
    top = whole
    for (x, y), title, height in zip(panels, titles, heights, strict=True):
        x["domain"], y["domain"] = [0, 1], [max(0, (top - height) / whole), top / whole]
        title.update(x=0.5, y=top / whole)
        top -= height + gap
    return whole


def _place_title(layout: Json, width: int, font: _Type) -> float:
    """Wrap the title and the subtitle, and return their height."""
    title, larger = layout.setdefault("title", {}), _Type(font.size + 2)
    text = larger.wrap(title.get("text", ""), width - font.size)
    subtitle = font.wrap(title.get("subtitle", {}).get("text", ""), width - font.size)
    title |= {"text": text, "font": {"size": larger.size}, "subtitle": {"text": subtitle, "font": {"size": font.size}}}
    # Anchored by its first line, which plotly otherwise places differently when there are several.
    title |= {"yref": "container", "y": 1, "yanchor": "bottom", "pad": {"b": -1.3 * larger.size}}
    return larger.height(text) + font.height(subtitle) + font.size * bool(text)


def _place_legend(layout: Json, data: list[Json], width: int, font: _Type) -> float:
    """Move the legend below, and return its height. Entries that overflow one row fall into equal columns."""
    listed = [trace for trace in data if trace.get("showlegend", trace["type"] != "heatmap") and "name" in trace]
    if not listed or layout.get("showlegend") is False:
        return 0
    entries = [font.size * (LEGEND_SYMBOL_ROOM + 0.95 * LETTER_WIDTH * len(trace["name"])) for trace in listed]
    rows = 1 if sum(entries) < width else math.ceil(len(entries) / max(1, width // max(entries)))
    at_foot = {"xref": "container", "x": 0.01, "xanchor": "left", "yref": "container", "y": 0, "yanchor": "bottom"}
    layout["legend"] = at_foot | {"orientation": "h", "traceorder": "normal", "maxheight": 1000}
    layout["legend"]["font"] = {"size": font.size - 1}
    return rows * LEGEND_ROW * font.size + font.size


def _trace_changes(trace: Json, layout: Json, cell: float, stacked: bool) -> Json:
    if "colorbar" in trace:
        start, end = layout["yaxis" + trace.get("yaxis", "y")[1:]].get("domain", (0, 1))
        beside_its_panel = {"x": 1.01, "y": (start + end) / 2, "len": end - start} if stacked else {}
        title = trace["colorbar"].get("title", {}) | {"font": layout["font"]}
        return {"colorbar": trace["colorbar"] | beside_its_panel | {"title": title}}
    if cell and "size" in trace.get("marker", {}):
        scale = cell / layout["meta"]["marked_cell"]
        outline = trace["marker"]["line"] | {"width": trace["marker"]["line"]["width"] * min(1, max(0.6, scale))}
        return {"marker": trace["marker"] | {"size": max(LEAST_MARK, trace["marker"]["size"] * scale), "line": outline}}
    return {}
