"""Figures of what the heads compute."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.errors import require_result
from dispersive_heads.plot.style import GREY, colour, figure, head_of, line, log_axis, pick, text, whiskers

_QUANTITIES = {"kernel_width": "the formula's kernel width", "pseudo_count": "the formula's pseudo-count"}


def program(programs: xr.Dataset, name: str | tuple[int, int]) -> go.Figure:
    """One program's main tables, between the two kinds of token that carry most of its attention.

    Scores are before the softmax, so only their differences matter. An entry that no prompt used is 0, or by age
    left out.
    """
    name = "{}.{}".format(*head_of(name))
    one = pick(require_result(programs, "the result of fit_programs", "written_kernel", "main_query"), program=name)
    query, key = one["main_query"].item(), one["main_key"].item()
    looks = one.sel(query=query, key=key)
    near, by_age = slice(-3, 3), looks["looks_age"].sel(age=slice(1, 29))
    panels = {
        "looks: by first digit": (
            looks["looks_digit_offset"].sel(digit_offset=near),
            "key's digit less query's",
            "score",
        ),
        "looks: by the number before": (
            looks["looks_offset_before"].sel(offset_before=slice(-8, 8)),
            "that less the latest number",
            "score",
        ),
        "looks: by age": (by_age.where(by_age != 0), "samples ago", "score"),
        "writes": (one["written_kernel"].dropna("offset"), "offset from the key's token", "logits"),
    }
    title = (
        f"Program for head {text(name)}: from {text(query).replace('_', ' ')} to {text(key).replace('_', ' ')}, "
        f"with a sink worth {float(one['pseudo_count']):.1f} samples"
    )
    fig = figure(title, tuple(panels), height=330, horizontal_spacing=0.08)
    for col, (values, x_title, y_title) in enumerate(panels.values(), start=1):
        writes = col == len(panels)
        # A floor on the range keeps noise from looking like a kernel.
        middle, least = float(values.max() + values.min()) / 2, 0.1 if writes else 1.0
        reach = 1.15 * max(least, float(values.max()) - middle)
        line(fig, values[values.dims[0]], values, name, colour(int(writes)), col=col, marker_size=4, showlegend=False)
        fig.update_xaxes(title=x_title, col=col)
        fig.update_yaxes(title=y_title, title_standoff=2, range=[middle - reach, middle + reach], col=col)
    return fig


def edits(test: xr.Dataset) -> go.Figure:
    """What each edit of the programs does to the loss and to the formula, beside what the programs alone predict."""
    edited = require_result(test, "the result of dispersion_test", "loss_change", "factor").drop_sel(edit="none")
    title = f"Edits to the programs, on {test['loss_change'].prompts} prompts, with 95% intervals"
    fig = figure(title, ("loss", *_QUANTITIES.values()), height=480, shared_yaxes=True, horizontal_spacing=0.04)
    rows = list(range(edited.sizes["edit"]))
    line(
        fig,
        edited["loss_change"],
        rows,
        "measured",
        colour(0),
        col=1,
        mode="markers",
        error_x=whiskers(edited, "loss_change"),
    )
    fig.add_vline(x=0, line={"color": GREY, "width": 1}, col=1).update_xaxes(title="change (nats)", col=1)
    for col, quantity in enumerate(_QUANTITIES, start=2):
        both = edited.sel(quantity=quantity)
        for index, origin in enumerate(both["origin"].values.tolist()):
            one = both.sel(origin=origin)
            if one["factor"].isnull().all():
                continue
            beside = [row + 0.25 * index for row in rows]
            line(
                fig,
                one["factor"],
                beside,
                origin,
                colour(index),
                col=col,
                mode="markers",
                error_x=whiskers(one, "factor"),
            )
        factors = both["factor"].fillna(1)
        limits = [min(0.5, float(factors.min()) / 1.5), max(2, float(factors.max()) * 1.5)]
        fig.add_vline(x=1, line={"color": GREY, "width": 1}, col=col)
        fig.update_xaxes(log_axis(limits, narrow=True), range=np.log10(limits), title="factor", col=col)
    return fig.update_yaxes(tickvals=rows, ticktext=edited["edit"].values.tolist(), autorange="reversed")


def narrowing(traced: xr.Dataset) -> go.Figure:
    """The width of a few samples, of their repeats and of fresh ones, and how much of its fall each edit carries."""
    require_result(traced, "the result of trace_narrowing", "width", "carried", "shown")
    panels = ("fitted width (bins)", "share of the change in log width")
    title = f"What sharpens the prediction, on {traced['width'].prompts} prompts, with 95% intervals"
    fig = figure(title, panels, column_widths=[0.35, 0.65])
    shown = [f"{traced.few}<br>samples", f"shown<br>{traced.repeats} times", f"{traced.few * traced.repeats}<br>fresh"]
    fig.add_bar(
        x=shown,
        y=traced["width"].values,
        error_y=whiskers(traced, "width"),
        marker_color=colour(5),
        showlegend=False,
        row=1,
        col=1,
    )
    cases = traced.stack(case=("intervention", "direction"))
    labels = [f"{intervention},<br>{direction.split()[0]}" for intervention, direction in cases["case"].values]
    for name, label, shade in (("carried", "chosen sites", colour(0)), ("random_carried", "random sets", GREY)):
        fig.add_bar(
            x=labels, y=cases[name].values, error_y=whiskers(cases, name), name=label, marker_color=shade, row=1, col=2
        )
    return fig.update_yaxes(tickformat=".0%", col=2)
