"""Any per-head result as a ranked table. The order follows the result's own verdicts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dispersive_heads.errors import InputError, require_result
from dispersive_heads.heads.ablate.leaders import with_verdicts
from dispersive_heads.heads.ablate.loss import LOSS_NAMES, loss_measure
from dispersive_heads.heads.describe.kernels import HEAD
from dispersive_heads.io.identity import differing_model
from dispersive_heads.stats.intervals import ENDS, known_mean, mean_interval, with_interval

KIND_COLUMNS = ("kind", "settled", "reach", "circuit")
MOST_ROWS = 10**6
_SITE_DIMENSIONS = (HEAD, ("sender",), ("edge",), ("program",), ("layer",))
_LAYER_NAMES = {"mlps": "mlp", "layers": "attn"}
_EXPECTED = "a result with a value for each head, such as that of sweep or find_heads"


@dataclass(frozen=True)
class _Order:
    value: str
    verdict: str | None = None
    """The rows for which this variable holds come first. A `rank` holds where there is one, a `kind` if dispersive."""
    by_size: bool = False
    """Whether a large negative value counts as much as a large positive one."""


# A result is ranked by the first of these of which it holds any value.
_ORDERS = (
    _Order("difference", "differs", by_size=True),
    _Order("effect", "clear", by_size=True),
    _Order("score", "chosen", by_size=True),
    _Order("slope", "significant", by_size=True),
    _Order("leading_correlation", "stands_out", by_size=True),
    _Order("correlation", "significant", by_size=True),
    _Order("attribution", "circuit"),
    _Order("attribution", "carrier"),
    _Order("dispersion", "kind"),
    _Order("total_effect"),
    _Order("restored_singly"),
    _Order("write_peak"),
    _Order("activity", by_size=True),
    _Order("direct", by_size=True),
)


def table(
    result: xr.Dataset | xr.DataArray, /, by: str | None = None, *, kinds: xr.Dataset | None = None, **selection: Any
) -> pd.DataFrame:
    """A result's heads, one to a row, with the most important first.

    The rows that pass the result's own test come first, so a large value with a wide interval does not lead.

    | result | first | then by |
    | --- | --- | --- |
    | `sweep`, `patch_paths`, `trace_circuit` | those that clearly raise the loss | the `effect` on the loss |
    | the same, for another `measure` | `clear` | the size of the `effect` |
    | `find_heads`, `trace_order` | `circuit`, `carrier` | `attribution` |
    | `head_kernels` | the dispersive heads | `dispersion` |
    | `correlate` | `stands_out` | the size of `leading_correlation` |
    | `dose_slopes` | `significant` | the size of `slope` |
    | `compare` | `differs` | the size of `difference` |
    | `head_activity`, `direct_effects` | | the size of the mean |
    | `kernel_controls` | | `total_effect` |
    | `fit_programs`, `evaluate_programs` | | `write_peak`, `restored_singly` |

    Each interval is that of one row by itself. The top rows were picked for being large, so on new prompts they tend
    to be a little smaller. In a screened sweep, a row whose `exact` is False holds only the gradient's estimate.

    Args:
        result: Any of the above, or your own DataArray over `layer` and `head`.
        by: Rank by this variable alone, largest first.
        kinds: A result of `find_heads` or `head_kernels` on the same model, whose `kind`, `settled`, `reach` and
            `circuit` become columns.
        selection: Labels to select, such as `measure="width"` or `n=16`. The default measure is the loss, or else the
            first. Values for each prompt are averaged over n and then over the prompts, with a 95% interval. Any other
            dimension that is left gives each head several rows.

    Returns:
        A pandas DataFrame, indexed by names such as `"10.2"`, `"mlp0"` or `"attn3"`. Its columns are the ranked value,
        its interval, and the result's other variables for that row. Heads that were not measured are left out. So are
        those whose ablation broke the model, which `attrs["broken"]` names.

    Raises:
        InputError: If the result has no values by head, if `by` or a selection is not in it, or if `kinds` is of
            another model or format.
    """
    if isinstance(result, xr.DataArray):
        by = by or str(result.name or "value")
        result = result.to_dataset(name=str(result.name or "value"))
    site = _site_dimensions(require_result(result, _EXPECTED))
    if {"change", "exact"} <= set(result) and "rank" not in result:  # early sweeps were stored without their verdicts
        result = with_verdicts(result)
    order = _order(result, site, by, selection)
    chosen = _selected(result, order.value, site, selection)
    if "measure" in chosen[order.value].coords and chosen["measure"].item() not in LOSS_NAMES:
        chosen = chosen.drop_vars(["rank", "confirmed"], errors="ignore")  # they are verdicts on the loss
    if order.verdict == "clear" and "rank" in chosen:
        order = _Order("effect", "rank")
    if "prompt" in chosen[order.value].dims:
        chosen = _averaged(chosen, order.value)
    if kinds is not None:
        chosen = chosen.assign(_kinds_for(result, kinds))

    rows = _rows(chosen, order, site)
    rows.index = pd.Index(_names(rows, site, result.attrs.get("over")), name="name")
    broken = rows.pop("broken").to_numpy(bool) if "broken" in rows else np.zeros(len(rows), dtype=bool)
    # A head with no kernel has no dispersion, but it has been measured, and it has a kind.
    measured = rows[order.value].notna().to_numpy() | ("kind" in result)
    ranked = _sorted(rows[measured & ~broken], order)
    ranked.attrs = {"by": order.value, "broken": list(dict.fromkeys(rows.index[broken]))}
    return ranked


def _site_dimensions(result: xr.Dataset) -> tuple[str, ...]:
    for dimensions in _SITE_DIMENSIONS:
        if set(dimensions) <= set(result.dims):
            return dimensions
    raise InputError(f"expected {_EXPECTED}; this Dataset has no dimension of heads, layers or senders")


def _order(result: xr.Dataset, site: tuple[str, ...], by: str | None, selection: dict[str, Any]) -> _Order:
    rankable = [
        str(name)
        for name, each in result.data_vars.items()
        if set(site) <= set(each.dims) and each.dtype.kind in "biuf"
    ]
    offer = ", ".join(name for name in rankable if not name.endswith(ENDS[1:])) or "no numbers for each head"
    if by is not None:
        if by not in rankable:
            raise InputError(f"cannot rank by {by!r}; this result has {offer}")
        return _Order(by)
    orders = [each for each in _ORDERS if each.value in rankable and each.verdict in (None, *result.data_vars)]
    if not orders:
        raise InputError(f"name the variable to rank by, with by=; this result has {offer}")
    selectable = [each for each in orders if set(selection) <= set(result[each.value].dims)] or orders
    return next((each for each in selectable if result[each.value].notnull().any()), selectable[-1])


def _selected(result: xr.Dataset, value: str, site: tuple[str, ...], selection: dict[str, Any]) -> xr.Dataset:
    others = [str(name) for name in result[value].dims if name not in site]
    if "measure" in others:  # measures have different units, so they are never ranked together
        selection = {"measure": loss_measure(result)} | selection
    for name, label in selection.items():
        if name not in others:
            raise InputError(f"{value} has no dimension {name!r} to select from; it has {', '.join(others) or 'none'}")
        if np.ndim(label) or label not in result[name].values.tolist():
            raise InputError(f"{name} must be one of {', '.join(map(str, result[name].values))}, not {label!r}")
    return result.sel(selection)


def _averaged(result: xr.Dataset, value: str) -> xr.Dataset:
    values = result[value].astype(float)
    by_length = (values if "n" in values.dims else values.expand_dims("n")).transpose(..., "prompt", "n")
    estimate = mean_interval(known_mean(by_length.values))
    return result.assign(with_interval(value, tuple(map(str, by_length.dims[:-2])), estimate))


def _kinds_for(result: xr.Dataset, kinds: xr.Dataset) -> dict[str, xr.DataArray]:
    require_result(kinds, "the result of find_heads or head_kernels as kinds", "kind")
    if not set(HEAD) <= set(result.dims):
        raise InputError("kinds describes heads, and this result is not by layer and head")
    if difference := differing_model(kinds, result):
        raise InputError(f"kinds is of another model or format: {difference}")
    if not all(np.isin(result[name], kinds[name]).all() for name in HEAD):
        raise InputError("kinds lacks some of this result's heads")
    at_heads = kinds[[name for name in KIND_COLUMNS if name in kinds]].sel(layer=result["layer"], head=result["head"])
    return {str(name): each for name, each in at_heads.data_vars.items()}


def _rows(result: xr.Dataset, order: _Order, site: tuple[str, ...]) -> pd.DataFrame:
    """Only the variables that have one value for each row. The others would multiply the rows."""
    value = result[order.value]
    if value.size > MOST_ROWS:
        raise InputError(f"{order.value} would give {value.size:,} rows; select from {value.dims[-1]!r}")
    dimensions = [*site, *(str(name) for name in value.dims if name not in site)]
    leading = [*(order.value + end for end in ENDS), order.verdict, *KIND_COLUMNS, "broken"]
    present = [str(name) for name in leading if name in result and set(result[name].dims) <= set(dimensions)]
    alike = [str(name) for name, each in result.data_vars.items() if set(each.dims) == set(dimensions)]
    columns = list(dict.fromkeys([*present, *alike]))
    rows = result[columns].to_dataframe(dimensions).reset_index()
    labels = [name for name in rows if name not in columns]
    return rows[[*labels, *columns]].astype({"rank": "Int64"} if "rank" in rows else {})


def _names(rows: pd.DataFrame, site: tuple[str, ...], over: str | None) -> list[str]:
    if site == HEAD:
        return [f"{layer}.{head}" for layer, head in zip(rows["layer"], rows["head"], strict=True)]
    prefix = _LAYER_NAMES.get(over or "", "layer") if site == ("layer",) else ""
    return [f"{prefix}{label}" for label in rows[site[0]]]


def _sorted(rows: pd.DataFrame, order: _Order) -> pd.DataFrame:
    values = rows[order.value].to_numpy(float)
    if order.verdict is None:
        passes = np.ones(len(rows), dtype=bool)
    elif order.verdict == "kind":
        passes = (rows["kind"] == "dispersive").to_numpy()
    else:
        passes = rows[order.verdict].fillna(0).to_numpy(bool)
    return rows.iloc[np.lexsort([-(abs(values) if order.by_size else values), ~passes])]
