"""The report's first picture: what the model predicts, and how few heads that takes."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.density.samples import as_trajectory
from dispersive_heads.errors import require_result
from dispersive_heads.plot.prediction import density
from dispersive_heads.plot.style import GREY, colour, figure, whiskers
from dispersive_heads.stats.wording import counted

SHOWN_LENGTH = 32


def overview(run: xr.Dataset, found: xr.Dataset | None = None) -> go.Figure:
    """The report's first picture: one prediction, and beside it how much of the gain a circuit keeps.

    Args:
        run: A trajectory. Its first prompt is drawn, at the length nearest to 32.
        found: From `find_heads`. Without it, or if it has no circuit, only the prediction is drawn.

    Raises:
        InputError: If a result is of another kind.
    """
    lengths = as_trajectory(run, "the trajectory")["n"].values
    n = int(lengths[np.abs(lengths - SHOWN_LENGTH).argmin()])
    example, title = density({"model's prediction": run}, n=n), f"One prediction, after {counted(n, 'number')}"
    if found is None or not require_result(found, "the result of find_heads", "does_task")["does_task"]:
        return example.update_layout(title={"text": title, "subtitle": {"text": ""}}, height=340)

    size, offered, sites = int(found["circuit"].sum()), int(found["attribution"].count()), "heads"
    share = "What a few heads keep of attention's help"
    if "circuit_mlps" in found:
        size, offered = size + int(found["circuit_mlps"].sum()), offered + found["circuit_mlps"].size
        sites, share = "heads and MLPs", "What a few heads and MLPs keep of the gain"
    fig = figure("", (title, share), height=300, horizontal_spacing=0.12)
    fig.add_traces(example.data, rows=1, cols=1)
    fig.update_xaxes(title=example.layout.xaxis.title.text, col=1)
    fig.update_yaxes(title="probability", range=example.layout.yaxis.range, col=1)
    bars = {"kept": (f"{size} chosen", colour(2)), "random_kept": (f"{size} at random", GREY)}
    for name, (label, shade) in bars.items():
        style = {"marker_color": shade, "width": 0.5, "showlegend": False, "row": 1, "col": 2}
        fig.add_bar(x=[label], y=[float(found[name])], error_y=whiskers(found, name), name=label, **style)
    fig.add_hline(y=1, line={"color": GREY, "dash": "dot", "width": 1}, col=2)
    fig.update_xaxes(title=f"{sites} left on, of {offered}", col=2)
    fig.update_layout(legend={"orientation": "h", "y": -0.3}, margin_t=35)
    return fig.update_yaxes(title="share kept", tickformat=".0%", zeroline=True, zerolinecolor="#444", col=2)
