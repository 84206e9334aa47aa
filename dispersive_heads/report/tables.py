"""Results as tables, and tables as CSV."""

import re

import pandas as pd
import xarray as xr

from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.stats.intervals import ENDS

HEAD = ["layer", "head"]
_HEAD_COLUMNS = (
    "kind",
    "settled",
    "reach",
    "dispersion",
    "evidence",
    "circuit",
    "attribution",
    "induction_score",
    "duplicate_token_score",
    "previous_token_score",
)
_CONTROL_COLUMNS = ("direct_effect", "indirect_effect", "location_share", "spread_share")


def sweep_table(effects: xr.Dataset) -> pd.DataFrame:
    """One row per swept site: those with a rank, then the others by their effect on the loss, broken ones last."""
    site = list(effects["broken"].dims)
    columns = {name: effects[name] for name in ("rank", "confirmed", "exact", "broken")}
    checks = {name: effects[name].mean(("prompt", "n")) for name in ("residual", "format_mass")}
    for measure in effects["measure"].values:
        heading = str(measure)
        while {heading + end for end in ENDS} & {*site, *columns, *checks}:  # a user's metric can have any name
            heading = f"metric_{heading}"
        one = effects.sel(measure=measure, drop=True)
        columns |= {heading + end: one[f"effect{end}"].where(~effects["broken"]) for end in ENDS}
    table, loss = xr.Dataset(columns | checks).to_dataframe(site).reset_index(), loss_measure(effects)
    table = table[table["exact"] | table[loss].notna()].astype({"rank": "Int64"})
    return table.sort_values(["rank", loss], ascending=[True, False], kind="stable")


def heads_table(found: xr.Dataset, controls: xr.Dataset | None) -> pd.DataFrame:
    """One row per head, the circuit first."""
    heads = found[_present(found, _HEAD_COLUMNS)]
    if controls is not None and "tried" in controls:
        heads = heads.merge(controls[_present(controls, _CONTROL_COLUMNS)])
    return (
        heads.to_dataframe(HEAD).reset_index().sort_values(["circuit", "attribution"], ascending=False, kind="stable")
    )


def flat_table(result: xr.Dataset, dimensions: list[str]) -> pd.DataFrame:
    """Every variable that has exactly these dimensions."""
    names = [name for name, variable in result.data_vars.items() if set(variable.dims) == set(dimensions)]
    return result[names].to_dataframe(dimensions).reset_index()


def _present(result: xr.Dataset, names: tuple[str, ...]) -> list[str]:
    """Each with its interval, where it has one."""
    return [name + end for name in names for end in ENDS if name + end in result]


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(entry: object) -> object:
        return f"'{entry}" if isinstance(entry, str) and re.match(r"\s*[=+\-@]|[\t\r]", entry) else entry

    return table.map(inert).rename(columns=inert).to_csv(index=False, float_format="%.6g").encode()


def csv_tables(results: dict[str, xr.Dataset]) -> dict[str, pd.DataFrame]:
    """The table of each result that has one, by the result's name."""
    makers = {
        "fit": lambda fit: flat_table(fit, ["prompt", "n"]),
        "schedule": lambda widths: flat_table(widths, ["n"]),
        "formula": lambda formula: flat_table(formula, ["parameter"]),
        "programs": lambda programs: flat_table(programs, ["program"]),
        "dispersion": lambda test: flat_table(test, ["origin", "edit", "quantity"]).merge(flat_table(test, ["edit"])),
        "narrowing": lambda traced: flat_table(traced, ["intervention", "direction"]),
        "slopes": lambda slopes: flat_table(slopes, HEAD),
        "sweep": sweep_table,
        "heads": lambda found: heads_table(found, results.get("controls")),
        "controls": lambda controls: flat_table(controls, ["group", "dose"]),
        "carry-over": lambda carried: flat_table(carried, ["task"]),
        "correlation": lambda found: flat_table(found, ["layer", "head", "role", "measure", "n"]).dropna(
            subset="correlation"
        ),
    }
    return {name: make(results[name]) for name, make in makers.items() if name in results}


def with_intervals_inline(table: pd.DataFrame, styles: dict[str, str] | None = None) -> pd.DataFrame:
    """For reading: a value and the two ends of its interval share one column, by default with three decimals."""
    table = table.copy()
    for name in [name for name in table if f"{name}_low" in table]:
        rows = zip(table[name], table.pop(f"{name}_low"), table.pop(f"{name}_high"), strict=True)
        table[name] = [_with_interval(*row, "z" + (styles or {}).get(name, ".3f")) for row in rows]
    return table


def _with_interval(value: float, low: float, high: float, style: str) -> str:
    if pd.isna(value):
        return ""
    return f"{value:{style}}" + (" (no interval)" if pd.isna(low) else f" [{low:{style}}, {high:{style}}]")


def with_site_names(table: pd.DataFrame, site: str) -> pd.DataFrame:
    """Add a column `site` of names such as "10.2", or of layers where the sites are not heads."""
    return table.assign(**{site: [".".join(map(str, at)) for at in table.filter(HEAD).to_numpy()]})
