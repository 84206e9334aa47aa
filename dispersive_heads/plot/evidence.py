"""Figures of the evidence about heads."""

from typing import Any

import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.errors import InputError, require_result
from dispersive_heads.plot.style import (
    GREY,
    Units,
    colour,
    figure,
    head_of,
    interval,
    line,
    log_axis,
    pick,
    shades,
    text,
    whiskers,
)

ORDINALS = ("first", "second", "third")
_CURVES = {
    "kept": ("kept by the heads alone", "share of the gain"),
    "lost": ("lost without them", "share of the gain"),
    "kl_removed": ("closeness to the model", "share of the KL removed"),
}
_SOURCE_TITLES = {"looks": "where it looks", "writes": "what it writes"}
_SOURCE_UNITS = {"looks": "excess share of attention", "writes": "excess logit"}


def head_card(
    found: xr.Dataset,
    layer: int | str | tuple[int, int],
    head: int | xr.Dataset | None = None,
    effects: xr.Dataset | None = None,
) -> go.Figure:
    """Where a head looks and what it writes, at its strongest token role and digit place, with the fitted kernel.

    Args:
        found: From `find_heads` or `head_kernels`.
        layer, head: The head, as `"10.2"`, `(10, 2)` or `10, 2`.
        effects: A sweep. If it ablated this head exactly, a third panel shows the first prompt's density without it.

    Raises:
        InputError: If a result is of another kind, or lacks the head.
    """
    if isinstance(head, xr.Dataset):  # head_card(found, "10.2", effects)
        head, effects = None, head
    layer, head = head_of(layer, head)
    require_result(found, "the result of find_heads or head_kernels", "profile_by_n", "kind")
    one = pick(found, layer=layer, head=head)
    channels = [strongest_channel(one, source) for source in _SOURCE_UNITS]
    channels = [each for each in channels if each["profile"].notnull().any()]
    if not channels:
        raise InputError(f"layer {layer} has no attention, so there is no head {layer}.{head} to draw")
    panels = [f"{_SOURCE_TITLES[each.source.item()]}, at the {each.role.item().replace('_', ' ')}" for each in channels]
    ablated = None
    if effects is not None:
        ablated = pick(require_result(effects, "a sweep", "clean_pdf", "exact"), layer=layer, head=head)
        ablated = ablated.isel(prompt=0, n=int(abs(ablated["n"] - 8).argmin("n"))) if ablated["exact"] else None
    if ablated is not None:
        panels.append(f"one density at n = {int(ablated['n'])}")
    role = ("" if one.get("settled", True) else " (not settled)") + (", in the circuit" if one.get("circuit") else "")
    fig = figure(f"Head {layer}.{head}: {one['kind'].item()}{role}", tuple(map(text, panels)), height=350)

    for col, channel in enumerate(channels, start=1):
        for n, shade in zip(one["n"].values, shades(one.sizes["n"]), strict=True):
            line(fig, one["offset"], channel["profile_by_n"].sel(n=n), f"n up to {n}", shade, col=col, marker_size=4)
        line(
            fig,
            one["offset"],
            channel["profile_fit"],
            "fitted kernel",
            colour(1),
            col=col,
            mode="lines",
            line_dash="dash",
        )
        fig.update_xaxes(title=f"offset in the {ORDINALS[channel.place.item()]} digit", dtick=2, col=col)
        # A floor on the range keeps noise from looking like a kernel.
        top = max(0.05, 1.1 * float(abs(channel["profile_by_n"]).max()))
        bottom = min(-0.15 * top, 1.1 * float(channel["profile_by_n"].min()))
        fig.update_yaxes(title=_SOURCE_UNITS[channel.source.item()], title_standoff=4, range=[bottom, top], col=col)
    if ablated is not None:
        units, last = Units.of(ablated), len(panels)
        for name, variable, shade in (("model", "clean_pdf", "black"), ("head ablated", "pdf", colour(3))):
            line(fig, units.at(ablated["bin"]), ablated[variable], name, shade, col=last, line_width=1.5)
        fig.update_xaxes(title=units.title, col=last).update_yaxes(title="probability", title_standoff=4, col=last)
    return fig


def strongest_channel(head: xr.Dataset, source: str) -> xr.Dataset:
    """One head's main channel if it is of this source, and else the one with the largest profile."""
    channels = head.isel(channel=head["source"].values == source)
    if head["evidence"].item() in channels["channel"].values:
        return channels.sel(channel=head["evidence"].item())
    return channels.isel(channel=int(abs(channels["profile"]).fillna(0).max("offset").argmax("channel")))


def circuit(found: xr.Dataset) -> go.Figure:
    """How much the leading heads keep alone, and how much is lost without them, against their number.

    Args:
        found: From `find_heads`.

    Raises:
        InputError: If it is no such result, or the model does not do the task.
    """
    if not require_result(found, "the result of find_heads", "does_task")["does_task"]:
        raise InputError("this model does not do the task, so there is no circuit to plot")
    curves = {name: titles for name, titles in _CURVES.items() if f"{name}_by_size" in found}
    fig = figure("Faithfulness against circuit size, on new prompts", tuple(title for title, _ in curves.values()))
    size, sets = int(found["circuit"].sum()), {"": ("the circuit", colour(1)), "random_": ("random heads", GREY)}
    for col, (name, (_, axis)) in enumerate(curves.items(), start=1):
        by_size = f"{name}_by_size"
        line(fig, found["size"], found[by_size], "leading heads", colour(0), band=interval(found, by_size), col=col)
        for prefix, (label, shade) in sets.items():
            if (variable := prefix + name) in found:
                point: dict[str, Any] = {"mode": "markers", "marker_size": 10, "error_y": whiskers(found, variable)}
                line(fig, [size], [float(found[variable])], label, shade, col=col, **point)
        if name != "kl_removed":  # the share of the gain that a search asks for
            fig.add_hline(y=0.9, line={"color": GREY, "dash": "dot", "width": 1}, col=col)
        fig.update_yaxes(title=axis, title_standoff=4, tickformat=".0%", col=col)
    return fig.update_xaxes(log_axis(found["size"], narrow=True), title="heads")
