"""The one look of every figure, and the pieces that figures share."""

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from plotly import colors, subplots

from dispersive_heads.errors import InputError
from dispersive_heads.lens import head_pairs

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#777777"
N_TITLE = "samples seen, n"
FONT_SIZE = 13
PANEL_TITLE, BAND = "panel title", "band"
"""The name of the annotation that titles a panel, and the `meta` of the trace that shades a line's interval."""
NO_UPLOAD = {"showSendToCloud": False, "displaylogo": False}

_AXIS = {
    "showline": True,
    "linecolor": "#444",
    "ticks": "outside",
    "gridcolor": "#eee",
    "zeroline": False,
    "automargin": True,
    "title": {"font": {"size": FONT_SIZE}},
}
_TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": FONT_SIZE, "color": "#222"},
        "colorway": PALETTE,
        "modebar": {"remove": ["sendChartToCloud"]},
        "plot_bgcolor": "white",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "title": {"x": 0.01, "xanchor": "left", "font": {"size": 15}},
        "margin": {"l": 60, "r": 20, "t": 70, "b": 55},
        "annotationdefaults": {"font": {"size": FONT_SIZE}},
    }
)


def text(value: Any) -> str:
    """Plotly reads tags in any label, and TeX between dollar signs."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def figure(title: str, panels: tuple[str, ...] = (), *, height: int = 420, **grid: Any) -> go.Figure:
    """With `panels`, one subplot for each of those titles, side by side unless `grid` says otherwise."""
    made = go.Figure()
    if panels:
        made = subplots.make_subplots(**{"cols": len(panels), "horizontal_spacing": 0.09} | grid, subplot_titles=panels)
        made.update_annotations(font_size=FONT_SIZE, name=PANEL_TITLE)
    return made.update_layout(template=_TEMPLATE, title_text=title, height=height)


def is_ours(fig: go.Figure) -> bool:
    """Whether `figure` began it, and it has the one row of flat panels that can be laid out anew."""
    one_row = len({axis.domain for axis in fig.select_yaxes()}) <= 1
    return fig.layout.template == _TEMPLATE and one_row and not any(trace.type == "scatter3d" for trace in fig.data)


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def shades(count: int) -> list[str]:
    """From light to dark, for growing n."""
    return colors.sample_colorscale("Viridis", np.linspace(0.85, 0, count).tolist())


def line(
    fig: go.Figure,
    x: Any,
    y: Any,
    name: str,
    shade: str,
    *,
    band: tuple | None = None,
    col: int | None = None,
    **trace: Any,
) -> None:
    """A line, over its interval if `band` is (low, high). A name gets one legend entry, however often it is drawn."""
    x, where = np.asarray(x), {} if col is None else {"row": trace.pop("row", 1), "col": col}
    if band is not None and (known := np.isfinite(band[0]) & np.isfinite(band[1])).any():
        low, high = (np.asarray(edge)[np.asarray(known)] for edge in band)
        outline = {"x": np.r_[x[np.asarray(known)], x[np.asarray(known)][::-1]], "y": np.r_[low, high[::-1]]}
        fill = {"fill": "toself", "fillcolor": shade, "opacity": 0.15, "mode": "none", "hoverinfo": "skip"}
        fig.add_scatter(**outline, **fill, meta=BAND, legendgroup=name, showlegend=False, **where)
    first = all(each.name != name for each in fig.data)
    style = {"mode": "lines+markers" if len(x) < 16 else "lines", "line_color": shade, "showlegend": first} | trace
    fig.add_scatter(x=x, y=np.asarray(y), name=name, legendgroup=name, **style, **where)


def interval(result: xr.Dataset, name: str) -> tuple[np.ndarray, np.ndarray]:
    return result[f"{name}_low"].values, result[f"{name}_high"].values


def whiskers(result: xr.Dataset, name: str) -> dict[str, Any]:
    """A variable's interval as error bars."""
    value, (low, high) = np.ravel(result[name]), map(np.ravel, interval(result, name))
    return {"array": high - value, "arrayminus": value - low, "thickness": 1, "width": 2}


def log_axis(values: Any, *, narrow: bool = False) -> dict[str, Any]:
    """Ticks at 1, 2 and 5, or only at powers of ten over a wide range or in a narrow panel, written in full."""
    known = np.asarray(values, dtype=float)
    known = known[np.isfinite(known) & (known > 0)]
    steps = (1,) if len(known) and known.max() > (50 if narrow else 500) * known.min() else (1, 2, 5)
    ticks = [step * 10.0**power for power in range(-9, 9) for step in steps]
    if len(known) and known.max() < 4 * known.min():
        return {"type": "log", "tickformat": "~g", "minorloglabels": "complete"}
    return {"type": "log", "tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}


@dataclass(frozen=True)
class Units:
    """Bins, or the user's own units where the samples were binned from a range."""

    origin: float = 0.0
    step: float = 1.0
    name: str = "bins"
    """Of a length along the axis."""
    title: str = "next number"

    @classmethod
    def of(cls, result: xr.Dataset) -> "Units":
        """A heading such as "height (cm)" or "height [cm]" gives the unit."""
        heading = str(result.attrs.get("value_name", ""))
        unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", heading)
        name = text(unit[1] if unit else f"units of {heading}")
        if "value_range" not in result.attrs:
            return cls(name=name, title=text(heading)) if heading else cls()
        low, high = result.attrs["value_range"]
        step = (high - low) / (result.sizes.get("bin") or result.attrs["bins"])
        return cls(low + step / 2, step, name if heading else "data units", text(heading) or "next value (data units)")

    def at(self, bins: Any) -> np.ndarray:
        return self.origin + self.step * np.asarray(bins)


def pick(result: xr.Dataset, **labels: Any) -> xr.Dataset:
    """`sel`, with an error that says what there is to choose from."""
    for name, label in labels.items():
        if label not in (known := result[name].values.tolist()):
            offer = ", ".join(map(str, known)) if len(known) < 10 else f"{known[0]} to {known[-1]}"
            raise InputError(f"{name} {label!r} does not exist; there are {offer}")
    return result.sel(labels)


def named(results: Mapping[str, xr.Dataset] | xr.Dataset, default: str) -> dict[str, Any]:
    """One result or several, by their names as labels."""
    if isinstance(results, xr.Dataset) or not isinstance(results, Mapping):
        return {default: results}
    if not results:
        raise InputError("there is nothing to plot: the mapping is empty")
    return {text(name): result for name, result in results.items()}


def head_of(layer: Any, head: Any = None) -> tuple[int, int]:
    """A head that is given as `"10.2"`, as `(10, 2)`, or as two arguments."""
    return head_pairs([layer if head is None else (layer, head)])[0]
