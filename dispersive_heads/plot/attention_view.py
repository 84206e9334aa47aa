"""Where a head looks: pooled by number as an ordinary figure, or token by token in circuitsvis."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from jaxtyping import Float

from dispersive_heads.errors import InputError, one_of, require_result
from dispersive_heads.plot.style import NO_UPLOAD, figure, head_of, named, text
from dispersive_heads.plot.token_view import AttentionView, brightest, save_page, token_view

UNSEEN_COLOUR = "#bbb"
# A cell of the view by value is widened through these until a row holds a few samples on average.
CELL_WIDTHS, SAMPLES_PER_ROW = (1, 2, 5, 10, 20, 50, 100), 3
_BLUES = [[0, "rgb(255,255,255)"], [0.3, "rgb(120,180,220)"], [0.6, "rgb(0,114,178)"], [1, "rgb(8,30,80)"]]

Patterns = Float[np.ndarray, "shown query key"]


class PooledView(go.Figure):
    """A plotly figure that also has an attention view's `pattern`, `tokens`, `html` and `save`."""

    _pattern: Patterns
    _tokens: list[str]

    @property
    def pattern(self) -> Patterns:
        """The first panel's attention from each number to each other, times the count of those before the first."""
        return self._pattern

    @property
    def tokens(self) -> list[str]:
        return self._tokens

    @property
    def html(self) -> str:
        return self.to_html(full_html=False, config=NO_UPLOAD, default_height=self.layout.height)

    def save(self, path: str | os.PathLike) -> None:
        """Write the view as a page of its own. Raises `InputError` unless `path` ends in `.html` or `.htm`."""
        save_page(self.html, path)


def attention(
    patterns: xr.Dataset | Mapping[str, xr.Dataset],
    by: str = "token",
    *,
    head: str | tuple[int, int] | None = None,
    role: str | None = None,
    weighted: bool = False,
) -> AttentionView | PooledView:
    """Where heads look, one head at a time, with queries down and keys across.

    Args:
        patterns: The result of `dh.attention`. A pooled view also takes several by name, such as one with and one
            without an ablation, and draws them side by side on one colour scale. A result that was made with
            `ablate=programs` is drawn beside the program's own pattern.
        by: `"token"`; `"number"`, which pools each number's tokens, in prompt order; or `"value"`, which averages that
            by the two numbers' values, so that a head that looks at near numbers shows as a band along the diagonal.
        head: The one head to show, such as `"10.2"`. By default a menu offers all, and the first is shown.
        role: Which of a number's tokens is the query when pooling; by default its first.
        weighted: Weigh each key by the norm of what the head reads there, which discounts the BOS sink.

    Returns:
        By token, a circuitsvis view. Otherwise a plotly figure, in which grey marks the pairs that never occur. Both
        have `save`, which writes a page, and `pattern`.

    Raises:
        InputError: If the head or the role is not in the result, or several results differ in their heads or samples.
    """
    one_of("by", by, ("token", "number", "value"))
    results = {name: _of_head(each, head) for name, each in named(patterns, "").items()}
    first = next(iter(results.values()))
    if not all(each["numbers"].equals(first["numbers"]) and _names(each) == _names(first) for each in results.values()):
        raise InputError("attention results that are shown side by side must have the same heads and samples")
    if by == "token":
        if len(results) > 1:
            raise InputError("the view by token shows one result; give by='number' or by='value' to compare several")
        return token_view(_weights(first, "pattern", weighted), first["text"].values.tolist(), _names(first), weighted)

    panels = {}
    for name, result in results.items():
        has_program = "program_pattern" in result and bool(result["program_pattern"].notnull().any())
        panels[name or "the head" * has_program] = _Pooled.of(result, "pattern", role, weighted)
        if has_program:
            panels[f"{name} program" if name else "its program"] = _Pooled.of(result, "program_pattern", role, weighted)
    return _pooled_view(panels, _names(first), by, weighted)


def _names(patterns: xr.Dataset) -> list[str]:
    return [f"{layer}.{head}" for layer, head in zip(patterns["layer"].values, patterns["head"].values, strict=True)]


def _of_head(patterns: Any, head: str | tuple[int, int] | None) -> xr.Dataset:
    require_result(patterns, "the result of dh.attention", "pattern", "value_norm", "numbers")
    if head is None:
        return patterns
    name = one_of("head", "{}.{}".format(*head_of(head)), _names(patterns))
    return patterns.isel(shown=[_names(patterns).index(name)])


def _weights(patterns: xr.Dataset, variable: str, weighted: bool) -> Patterns:
    pattern = patterns[variable].values.astype(float)
    if weighted:
        pattern = pattern * patterns["value_norm"].values[:, None]
        pattern /= np.maximum(pattern.sum(-1, keepdims=True), 1e-30)
    return pattern


@dataclass(frozen=True)
class _Pooled:
    """Attention from one token of each number to all those of each earlier one; NaN where the key is not earlier."""

    weights: Patterns
    numbers: np.ndarray
    role: str

    @classmethod
    def of(cls, patterns: xr.Dataset, variable: str, role: str | None, weighted: bool) -> "_Pooled":
        in_number, roles, numbers = patterns["sample"].values >= 0, patterns["role"].values, patterns["numbers"].values
        offered, count = list(dict.fromkeys(roles[in_number].tolist())), len(numbers)
        role = offered[0] if role is None else one_of("role", role, offered)
        # A separator can take several tokens, of which the last predicts the next number.
        queries = np.flatnonzero(roles == role).reshape(count, -1)[:, -1]
        pattern = _weights(patterns, variable, weighted)
        pooled = pattern[:, queries][..., in_number].reshape(len(pattern), count, count, -1).sum(-1)
        # A late query shares its attention among more numbers, and would otherwise be faint.
        earlier = np.arange(count)[:, None]
        return cls(np.where(np.arange(count) < earlier, pooled * earlier, np.nan), numbers, role)

    def by_number(self) -> tuple[np.ndarray, float, Patterns]:
        """The cells' centres, their width, and their values."""
        return np.arange(len(self.numbers)) + 1, 1, self.weights

    def by_value(self) -> tuple[np.ndarray, float, Patterns]:
        wanted = SAMPLES_PER_ROW * (np.ptp(self.numbers) + 1) / len(self.numbers)
        width = next((each for each in CELL_WIDTHS if each >= wanted), CELL_WIDTHS[-1])
        cells = np.arange(self.numbers.min() // width, self.numbers.max() // width + 1)
        inside = (self.numbers // width == cells[:, None]).astype(float)
        with np.errstate(invalid="ignore"):
            means = (inside @ np.nan_to_num(self.weights) @ inside.T) / (inside @ ~np.isnan(self.weights) @ inside.T)
        return cells * width + (width - 1) / 2, width, means


def _pooled_view(panels: dict[str, _Pooled], heads: list[str], by: str, weighted: bool) -> PooledView:
    first = next(iter(panels.values()))
    cells = [each.by_value() if by == "value" else each.by_number() for each in panels.values()]
    (centres, width, _), values = cells[0], np.array([each[2] for each in cells]).round(4)
    tops = [brightest(values[:, shown]) for shown in range(len(heads))]
    titles = [f"Where head {name} looks from the {text(first.role).replace('_', ' ')}" for name in heads]
    what = "value" if by == "value" else "place in the prompt"

    view = PooledView(figure(titles[0], tuple(panels) if any(panels) else (), height=560, horizontal_spacing=0.1))
    bar = {"thickness": 14, "title": {"text": "attention times earlier numbers", "side": "right"}}
    for index, panel in enumerate(values):
        where: dict[str, Any] = {"row": 1, "col": index + 1} if any(panels) else {}
        readout = f"query {what} %{{y}}, key {what} %{{x}}: %{{z:.3g}}<extra></extra>"
        scale = {"zmin": 0, "zmax": tops[0], "colorscale": _BLUES, "showscale": index == len(values) - 1}
        view.add_heatmap(
            x=centres, y=centres, z=panel[0], **scale, colorbar=bar, hovertemplate=readout, hoverongaps=False, **where
        )
    ends, axis = [centres[0] - width / 2, centres[-1] + width / 2], {"showgrid": False, "constrain": "domain"}
    view.update_xaxes(axis, title=f"key: {what} of the earlier number", range=ends, constraintoward="right")
    view.update_yaxes(axis, title=f"query: {what} of the current number", range=ends[::-1])
    for y_axis in view.select_yaxes():
        y_axis.scaleanchor = y_axis.anchor or "x"

    notes = [f"One prompt of {len(first.numbers)} numbers", *["weighted by value norm"] * weighted]
    notes += [f"a cell averages {width} by {width} values"] * (width > 1)
    subtitle = f"{'; '.join(notes)}. Grey: no such pair. 1 is an even share; the top 2% are darkest."
    view.update_layout(title_subtitle_text=subtitle, plot_bgcolor=UNSEEN_COLOUR, margin_t=110, meta={"square": True})
    if len(heads) > 1:
        view.update_layout(updatemenus=[_menu(heads, titles, values, tops)])

    order = np.argsort(first.numbers, kind="stable") if by == "value" else np.arange(len(first.numbers))
    view._pattern = np.nan_to_num(first.weights)[:, order][..., order]
    view._tokens = [f"{number} " for number in first.numbers[order]]
    return view


def _menu(heads: list[str], titles: list[str], values: np.ndarray, tops: list[float]) -> dict[str, Any]:
    def button(shown: int) -> dict[str, Any]:
        changes = [{"z": values[:, shown].tolist(), "zmax": tops[shown]}, {"title.text": titles[shown]}]
        return {"label": f"head {heads[shown]}", "method": "update", "args": changes}

    return {"buttons": [*map(button, range(len(heads)))], "x": 1, "xanchor": "right", "y": 1.08, "yanchor": "bottom"}
