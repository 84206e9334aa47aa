"""`read_samples`: from a file or an array to samples."""

import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from dispersive_heads.density.samples import as_numbers, as_samples, bins_for
from dispersive_heads.errors import InputError, first_line
from dispersive_heads.io.reading.binning import ValueRange, as_prompts, binned
from dispersive_heads.io.reading.layout import lay_out
from dispersive_heads.io.reading.options import Options
from dispersive_heads.io.reading.text import decoded
from dispersive_heads.io.reading.values import Values, read_values

MAX_FILE_BYTES = 64 * 2**20
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


def read_samples(
    path: str | os.PathLike | ArrayLike,
    *,
    column: str | int | None = None,
    rows: bool = False,
    prompts: int | None = None,
    value_range: ValueRange = None,
    digits: int = 2,
    delimiter: str | None = None,
    decimal_mark: str | None = None,
    header: int | Literal[False] | None = None,
    sheet: str | int | None = None,
    skip_blank: bool = False,
    summary_rows: str = "refuse",
    drop_outside: bool = False,
    drop_remainder: bool = False,
) -> xr.Dataset:
    """Your own numbers as samples. Nothing is clipped or rounded, and nothing is left out unless an option says so.

    Args:
        path: A file of at most 64 MiB: one number a line, a pasted prompt, a list, a delimited table, an `.xlsx`
            workbook or a `.npy` array. Or the values: a Series, or an array `[sample]` or `[prompt, sample]`.
        column: A heading, in any letter case, or a column number from 1. Needed where several columns hold numbers.
        rows: Read each row as a prompt.
        prompts: Cut the numbers, in their order, into this many prompts of equal length.
        value_range: Bin real values: `(low, high)` is divided evenly, with `high` in the last bin. `"auto"` takes the
            data's extremes, unless outliers would leave the other values under a quarter of the bins.
        digits: 1, 2 or 3, for 10, 100 or 1,000 bins.
        delimiter: What divides a row into cells: one character, `"tab"` or `"space"`.
        decimal_mark: `"."` or `","`. The other one may then group thousands.
        header: The number, from 1, of the last row above the data; `False` if the data start in row 1.
        sheet: A workbook's sheet, by name or by number from 1. Needed where several hold numbers.
        skip_blank: Leave out empty cells, and NaN in an array.
        summary_rows: What to do with rows such as "Total" or "Median": `"refuse"`, `"skip"` or `"keep"`.
        drop_outside: Leave out the values outside `value_range`.
        drop_remainder: Leave out the last few numbers, if they do not divide into `prompts`.

    Returns:
        `samples[prompt, sample]`. The attribute `reading` says what was read and left out, and `value_range` holds the
        range, from which plots show your units. `value_name` is the column's heading, if it has one.

    Raises:
        InputError: If a cell cannot be used, or the file can be read in two ways. The message names the row, and the
            option that settles it as the command line spells it.
    """
    is_file, bins = isinstance(path, str | os.PathLike), bins_for(digits)
    try:
        options = Options(column, rows, delimiter, decimal_mark, header, sheet, skip_blank, summary_rows)
        if isinstance(path, str | os.PathLike):
            name = Path(path).name
            values, origin, heading = _read_file(Path(path).expanduser(), options)
        else:
            heading = str(getattr(path, "name", None) or "")
            name = origin = heading or "an array"
            values = _read_array(path, options)
        samples, ends, notes = binned(values, value_range, bins, drop_outside)
        del values  # the largest files need its memory
        said = f"Read {samples.size:,} numbers from {origin}"
        said += "" if ends is None else f", binned over {ends[0]:g} to {ends[1]:g}"
        samples, dropped = as_prompts(samples, prompts, drop_remainder)
    except InputError as error:
        raise InputError(f"cannot read {path if is_file else 'these values'}: {error}") from None
    attrs: dict[str, Any] = {"target": name, "reading": "; ".join([said, *notes, *dropped]) + "."}
    if heading:
        attrs["value_name"] = heading
    if ends is not None:
        attrs["value_range"] = np.array(ends)
    return as_samples(samples, digits=digits).assign_attrs(attrs)


def _read_file(source: Path, options: Options) -> tuple[Values, str, str]:
    """The values, words for the part of the file that held them, and their heading if they have one."""
    if not source.is_file():
        raise InputError("there is no such file")
    if (size := source.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"it has {size / 2**20:,.0f} MiB, over the limit of {MAX_FILE_BYTES // 2**20} MiB")
    if (suffix := source.suffix.lower()) in _OTHER_SPREADSHEETS:
        raise InputError("save it as .xlsx or CSV")
    if suffix == ".npy":
        try:
            array = np.load(source, allow_pickle=False, mmap_mode="r")
        except (ValueError, EOFError, OSError) as error:
            raise InputError(f"it is not a plain NumPy array ({first_line(error)})") from None
        return _read_array(array, options), source.name, ""
    if suffix in _WORKBOOKS:
        from dispersive_heads.io.reading.workbook import sheet_as_text  # openpyxl is slow to import

        text, title = sheet_as_text(source, options)
        within = f"sheet {title!r} of "
    elif options.sheet is not None:
        raise InputError("only an .xlsx workbook has sheets")
    else:
        text, within = decoded(source.read_bytes()), ""
    layout = lay_out(text, options)
    column = f"column {layout.name!r} of " if layout.name else f"column {layout.column + 1} of " * (layout.width > 1)
    origin = f"{column}{within}{source.name}, from row {layout.first.number} on"
    return read_values(text.content, layout, options), origin, layout.name or ""


def _read_array(array: Any, options: Options) -> Values:
    if options != Options(rows=options.rows, skip_blank=options.skip_blank):
        raise InputError("an array has no columns, delimiter, heading or sheets to choose; pass only the values")
    if isinstance(array, pd.DataFrame) and array.shape[1] > 1 and not options.rows:
        raise InputError("pass one column of the DataFrame, or give rows=True if each row is a prompt")
    if isinstance(array, xr.DataArray) and set(array.dims) == {"prompt", "sample"}:
        array = array.transpose("prompt", "sample")
    numbers = as_numbers("its entries", array)
    if numbers.ndim not in (1, 2) or not numbers.size:
        raise InputError(f"it must have shape [sample] or [prompt, sample], not {numbers.shape}")
    numbers = numbers.reshape(1, -1) if numbers.ndim == 1 or numbers.shape[1] == 1 else numbers
    length, blank = numbers.shape[1], np.isnan(numbers)

    def place(index: int) -> str:
        return f"sample {index % length} of prompt {index // length}"

    if not blank.any():
        return Values(numbers, place)
    if not options.skip_blank or len(numbers) > 1 or blank.all():
        remedy = "; give --skip-blank to leave such entries out" * (len(numbers) == 1 and not options.skip_blank)
        raise InputError(f"{place(int(blank.argmax()))} is NaN{remedy}")
    kept = np.flatnonzero(~blank)
    return Values(numbers[:, kept], lambda index: place(int(kept[index])), [f"skipped {blank.sum():,} NaN"])
