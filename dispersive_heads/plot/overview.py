"""The report's first picture: what the model predicts, and how few heads that takes."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.plot.prediction import density
from dispersive_heads.plot.style import GREY, colour, figure, whiskers
from dispersive_heads.stats.wording import counted

SHOWN_LENGTH = 32


def overview(run: xr.Dataset, found: xr.Dataset | None) -> go.Figure:
    """One density of a trajectory, and beside it what a search's circuit keeps, if it found one."""
    lengths = run["n"].values
    n = int(lengths[np.abs(lengths - SHOWN_LENGTH).argmin()])
    example, title = density({"model's prediction": run}, n=n), f"One prediction, after {counted(n, 'number')}"
    if found is None or not found["does_task"]:
        return example.update_layout(title={"text": title, "subtitle": {"text": ""}}, height=340)

    size = int(found["circuit"].sum())
    fig = figure("", (title, "What a few heads keep of attention's help"), height=330, horizontal_spacing=0.12)
    fig.add_traces(example.data, rows=1, cols=1)
    fig.update_xaxes(title=example.layout.xaxis.title.text, col=1)
    fig.update_yaxes(title="probability", range=example.layout.yaxis.range, col=1)
    bars = {"kept": (f"{size} chosen", colour(2)), "random_kept": (f"{size} at random", GREY)}
    for name, (label, shade) in bars.items():
        style = {"marker_color": shade, "width": 0.5, "showlegend": False, "row": 1, "col": 2}
        fig.add_bar(x=[label], y=[float(found[name])], error_y=whiskers(found, name), name=label, **style)
    fig.add_hline(y=1, line={"color": GREY, "dash": "dot", "width": 1}, col=2)
    fig.update_xaxes(title=f"heads left on, of {found['circuit'].size}", col=2)
    return fig.update_yaxes(title="share kept", tickformat=".0%", zeroline=True, zerolinecolor="#444", col=2)
