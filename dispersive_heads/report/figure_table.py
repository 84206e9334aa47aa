"""The points that a figure draws, as a table."""

import html
import re
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from dispersive_heads.plot.style import BAND, PANEL_TITLE


def figure_table(fig: go.Figure) -> pd.DataFrame:
    """One row for each point, with its interval, and at every step of a slider.

    If all the panels share their axes' titles, those head the columns; otherwise `x axis` and `y axis` give them.
    """
    titles = [each.text for each in fig.layout.annotations if each.name == PANEL_TITLE]
    parts, band = [], None
    for index, trace in enumerate(fig.data):
        if trace.meta == BAND:
            band = trace
            continue
        axes = {name: fig.layout[f"{name}axis{(trace[f'{name}axis'] or name)[1:]}"] for name in "xy"}
        panel = _plain(titles[int((trace.xaxis or "x")[1:] or 1) - 1]) if titles else None
        labels = {"panel": panel, "series": _plain(trace.name) or None}
        labels |= {f"{name} axis": _plain(axis.title.text) or name for name, axis in axes.items()}
        points = _cells(trace) if trace.type == "heatmap" else _points(trace, band)
        if axes["y"].ticktext is not None and axes["y"].type != "log":
            nearest = abs(points["y"].to_numpy()[:, None] - np.array(axes["y"].tickvals)).argmin(1)
            points["y"] = [_plain(axes["y"].ticktext[row]) for row in nearest]
        parts.append(_at_every_step(fig, index, points).assign(**labels))
        band = None

    table = pd.concat(parts, ignore_index=True)
    order = ["panel", "series", "n", "x axis", "x", "y axis", "y", "value", "low", "high"]
    table = table.filter(order).dropna(axis=1, how="all")
    for name in "xy":
        if table[f"{name} axis"].nunique() == 1:
            table = table.rename(columns={name: table.pop(f"{name} axis").iloc[0]})
    return table


def _plain(label: Any) -> str:
    return html.unescape(re.sub(r"<[^>]*>", " ", label or "")).strip()


def _cells(trace: go.Heatmap) -> pd.DataFrame:
    x, y = np.meshgrid(trace.x, trace.y)
    values = trace.z if trace.customdata is None else trace.customdata  # where the colours are on another scale
    return pd.DataFrame({"x": x.ravel(), "y": y.ravel(), "value": np.ravel(values)})


def _points(trace: Any, band: go.Scatter | None) -> pd.DataFrame:
    points = pd.DataFrame({name: [_plain(at) if isinstance(at, str) else at for at in trace[name]] for name in "xy"})
    if band is not None:  # it runs out along the low ends, and back along the high ones
        half = len(band.x) // 2
        ends = pd.DataFrame({"x": band.x[:half], "low": band.y[:half], "high": band.y[half:][::-1]})
        return points.merge(ends, on="x", how="left")
    for name in "xy":
        if (bars := trace[f"error_{name}"]).array is not None:
            return points.assign(low=points[name] - bars.arrayminus, high=points[name] + bars.array)
    return points


def _at_every_step(fig: go.Figure, trace: int, points: pd.DataFrame) -> pd.DataFrame:
    steps = fig.layout.sliders[0].steps if fig.layout.sliders else ()
    if not steps or trace not in steps[0].args[2]:
        return points
    moved = [{"n": int(step.label), "x": step.args[0]["x"][trace], "y": step.args[0]["y"][trace]} for step in steps]
    return pd.concat(map(pd.DataFrame, moved))
