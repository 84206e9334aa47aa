"""Figures as files. In a PDF or an SVG everything is a vector, a heatmap included."""

import os
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
from plotly import colors

from dispersive_heads.errors import InputError, first_line, one_of, whole_number
from dispersive_heads.io.storage import write_bytes
from dispersive_heads.plot.projection import flattened, is_three_dimensional
from dispersive_heads.plot.reflow import SIDE_BY_SIDE_FROM, reflowed
from dispersive_heads.plot.style import is_ours

COLUMN_WIDTH = 320
"""One column of a two-column paper: 3.33 inches, at 96 pixels to the inch."""
COLOUR_LEVELS = 128


def export(fig: go.Figure, path: str | os.PathLike, *, width: int | str = 900, scale: float = 2) -> None:
    """Write a figure as PNG, SVG or PDF, by the path's ending. Needs Chrome or Chromium, and no network.

    Sliders and menus are left out. SVG and PDF hold only vectors, so they draw a three-dimensional figure as its
    flat projection.

    Args:
        fig: Any plotly figure.
        width: In pixels, of which 96 make an inch, or `"column"` for 3.33 inches. Below 800, this library's figures
            stack their panels and wrap their titles, so that the type keeps its size.
        scale: How many dots of a PNG go to a pixel.

    Raises:
        InputError: If `fig` is no figure, the ending or the width is unknown, or there is no Chrome.
    """
    import kaleido

    if not isinstance(fig, go.Figure):
        raise InputError(f"expected a plotly figure, not a {type(fig).__name__}")
    kind = one_of("the file's ending", Path(path).suffix.lower().removeprefix("."), ("png", "svg", "pdf"))
    pixels = COLUMN_WIDTH if width == "column" else whole_number("width, unless it is 'column',", width, least=10)

    drawn = flattened(fig) if kind != "png" and is_three_dimensional(fig) else go.Figure(fig)
    drawn.layout.sliders = drawn.layout.updatemenus = ()
    spec = drawn.to_dict()
    if pixels < SIDE_BY_SIDE_FROM and is_ours(drawn):
        narrow = reflowed(spec, pixels)
        traces = [trace | changes for trace, changes in zip(spec["data"], narrow.traces, strict=True)]
        spec = {"data": traces, "layout": narrow.layout}
    if kind != "png":
        spec["data"] = [part for pair in zip(drawn.data, spec["data"], strict=True) for part in _as_vectors(*pair)]

    height = spec["layout"].get("height") or 500
    options = {"format": kind, "width": pixels, "height": height, "scale": scale if kind == "png" else 1}
    try:
        content = kaleido.calc_fig_sync(spec, opts=options, kopts={"mathjax": False})
    except kaleido.errors.ChromeNotFoundError as error:
        raise InputError(
            f"exporting needs Chrome or Chromium; `plotly_get_chrome` installs one ({first_line(error)})"
        ) from None
    write_bytes(path, content)


def _as_vectors(trace: go.Heatmap, spec: dict) -> list[dict]:
    """Plotly paints a heatmap as a bitmap. This draws the cells as rectangles, one trace for each colour."""
    if trace.type != "heatmap" or not _has_a_known_scale(trace):
        return [spec]
    axes = {name: spec[name] for name in ("xaxis", "yaxis") if name in spec}
    common = axes | {"type": "scatter", "showlegend": False}
    values, (across, up) = np.asarray(trace.z, dtype=float), (_edges(trace.x), _edges(trace.y))
    least = float(np.nanmin(values)) if trace.zmin is None else trace.zmin
    most = float(np.nanmax(values)) if trace.zmax is None else trace.zmax
    levels = np.rint(((values - least) / (most - least or 1)).clip(0, 1) * COLOUR_LEVELS)
    scale = [list(stop) for stop in trace.colorscale]

    parts = []
    for level in np.unique(levels[~np.isnan(levels)]):
        row, column = np.nonzero(levels == level)
        left, right, low, high, gap = across[column], across[column + 1], up[row], up[row + 1], np.nan * row
        x, y = np.ravel([left, right, right, left, left, gap], "F"), np.ravel([low, low, high, high, low, gap], "F")
        (shade,) = colors.sample_colorscale(scale, [float(level) / COLOUR_LEVELS])
        # An outline of the cell's own colour hides the seams that a viewer's smoothing leaves between cells.
        outline = {"color": "#ddd" if trace.xgap else shade, "width": 0.5, "simplify": False}
        cells = {"x": x.tolist(), "y": y.tolist(), "mode": "lines", "fill": "toself", "fillcolor": shade}
        parts.append(common | cells | {"line": outline})
    bar = {"color": [least], "cmin": least, "cmax": most, "colorscale": scale}
    bar |= {"showscale": spec.get("showscale", True), "colorbar": spec.get("colorbar", {})}
    return [*parts, common | {"x": [None], "y": [None], "mode": "markers", "marker": bar}]


def _has_a_known_scale(trace: go.Heatmap) -> bool:
    """True of every heatmap of this library. A user's own may leave its colours or its cells' places to plotly."""
    is_numeric = all(at is not None and np.asarray(at).dtype.kind in "iuf" for at in (trace.x, trace.y))
    return is_numeric and trace.colorscale is not None and trace.zmid is None and not trace.reversescale


def _edges(centres: np.ndarray) -> np.ndarray:
    centres = np.asarray(centres, dtype=float)
    steps = np.diff(centres) if len(centres) > 1 else np.ones(1)
    return np.r_[centres[0] - steps[0] / 2, (centres[:-1] + centres[1:]) / 2, centres[-1] + steps[-1] / 2]
