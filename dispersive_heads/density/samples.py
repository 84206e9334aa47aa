"""Checked samples, context lengths and densities, and the trajectory Dataset that holds them."""

from collections.abc import Iterable, Set
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from dispersive_heads.density.arrays import (
    as_bin_numbers,
    as_numbers,
    as_probabilities,
    bins_for,
    check_size,
    digits_for,
)
from dispersive_heads.errors import InputError, require_result

Samples = xr.Dataset | ArrayLike
Lengths = Iterable[int] | int

# An attribute of a truth that changes with n. It outlives `.sel(n=8)`, after which the shape no longer tells.
CHANGING = "changes_with_n"
TRAJECTORY = "a trajectory, from extract, trajectory, fit_kernel or an estimator"


def as_samples(samples: Samples, truth: ArrayLike | None = None, digits: int | None = None) -> xr.Dataset:
    """The standard form: `samples[prompt, sample]`, a `bin` coordinate and the truth, if it is known.

    That is `truth[prompt, bin]`, or `truth[prompt, n, bin]`: the density of the sample that follows the first n.
    """
    if isinstance(samples, xr.DataArray) and set(samples.dims) <= {"prompt", "sample"}:
        samples = samples.to_dataset(name="samples")
    known = samples.attrs if isinstance(samples, xr.Dataset) else {}
    attrs = {key: known[key] for key in ("target", "seed", "value_range", "value_name") if key in known}
    return xr.Dataset(_sample_variables(samples, truth, digits), attrs=attrs)


def _sample_variables(samples: Samples, truth: ArrayLike | None, digits: int | None) -> dict[str, Any]:
    sizes = {} if digits is None else {f"digits={digits}": bins_for(digits)}
    labels, truth_lengths = None, None
    if isinstance(samples, xr.Dataset):
        require_result(samples, "samples, from a target or read_samples", "samples")
        source = with_dimension(samples, "prompt")
        variables = source.variables
        if "sample" not in variables["samples"].dims:
            raise InputError("samples has no 'sample' dimension")
        if not _counts_up(source, "bin"):
            raise InputError("the bins are cut or reordered; pass the whole density")
        if "bin" in source.sizes:
            sizes["the samples"] = source.sizes["bin"]
        if truth is None and "truth" in variables:
            truth = source["truth"]
            if _changes(truth) and not _counts_up(source, "sample"):
                raise InputError("the samples are cut or reordered, so the truth at each n is no longer theirs")
        labels = variables["prompt"].values if "prompt" in variables else None
        samples = variables["samples"].transpose(..., "sample").values

    if isinstance(truth, xr.DataArray) and "bin" in truth.dims:
        truth, truth_lengths = _labelled_truth(truth)
    density = None if truth is None else as_probabilities("truth", truth)
    if density is not None:
        sizes["truth"] = density.shape[-1]
    if len(set(sizes.values())) > 1:
        raise InputError("the bins differ: " + ", ".join(f"{size} for {name}" for name, size in sizes.items()))
    bins = next(iter(sizes.values()), 100)
    values = as_bin_numbers(samples, bins_for(digits_for(bins)))

    checked: dict[str, Any] = {
        "samples": (("prompt", "sample"), values),
        "prompt": np.arange(len(values)) if labels is None else labels,
        "sample": np.arange(values.shape[1]),
        "bin": np.arange(bins),
    }
    if density is not None and density.ndim == 3:
        checked |= _changing_truth(density, truth_lengths, *values.shape)
    elif density is not None:
        if density.shape[:-1] not in ((), (1,), (len(values),)):
            raise InputError(f"truth has shape {density.shape}, but there are {len(values)} prompts")
        checked["truth"] = ("prompt", "bin"), np.broadcast_to(density, (len(values), bins)).copy()
    return checked


def _changes(truth: xr.DataArray) -> bool:
    return "n" in truth.dims or CHANGING in truth.attrs


def _labelled_truth(truth: xr.DataArray) -> tuple[np.ndarray, np.ndarray | None]:
    """Its values in the standard order and, if it changes with n, the lengths that it is labelled with."""
    if not _changes(truth):
        return truth.transpose(..., "bin").values, None
    if "n" not in truth.dims and "n" not in truth.coords:
        raise InputError("the truth changes with n, but its n was dropped; select lengths with a list, as .sel(n=[8])")
    truth = truth.expand_dims([name for name in ("prompt", "n") if name not in truth.dims])
    return truth.transpose(..., "prompt", "n", "bin").values, truth["n"].values if "n" in truth.coords else None


def _changing_truth(
    truth: Float[np.ndarray, "#prompt n bin"], lengths: Int[np.ndarray, "n"] | None, prompts: int, count: int
) -> dict[str, Any]:
    if len(truth) not in (1, prompts):
        raise InputError(f"truth has shape {truth.shape}, but there are {prompts} prompts")
    if lengths is None:
        if truth.shape[1] not in (count, count + 1):
            raise InputError(f"{count} samples need {count} or {count + 1} rows of truth, not {truth.shape[1]}")
        lengths = np.arange(truth.shape[1])
    reached = lengths <= count
    values = np.broadcast_to(truth, (prompts, *truth.shape[1:]))[:, reached]
    return {"n": lengths[reached], "truth": (("prompt", "n", "bin"), values, {CHANGING: 1})}


def at_lengths(base: xr.Dataset, lengths: Int[np.ndarray, "n"]) -> xr.Dataset:
    """Standard samples with the coordinate `n = lengths`. A truth that changes with n is cut to those lengths."""
    lengths = np.asarray(lengths)
    if "n" not in base.dims:
        return base.assign_coords(n=lengths)
    if len(missing := np.setdiff1d(lengths, base["n"].values)):
        raise InputError(f"the truth changes with n and is not known at n = {missing[0]}; pass lengths that it has")
    return base.sel(n=lengths)


def truth_by_length(result: xr.Dataset) -> Float[np.ndarray, "prompt n bin"]:
    """Either kind of truth at each of the result's lengths, as a read-only view."""
    truth = result["truth"].variable
    shape = [result.sizes[name] for name in ("prompt", "n", "bin")]
    return np.broadcast_to(truth.set_dims(("prompt", "n", "bin")).values, shape)


def _counts_up(result: xr.Dataset, name: str) -> bool:
    labels = result.variables.get(name)
    return labels is None or np.array_equal(labels.values, np.arange(labels.size))


def as_lengths(lengths: Lengths | None, available: int, *, first: int = 0) -> Int[np.ndarray, "n"]:
    """Context lengths, in the order given. The default is every one from `first` to all the samples."""
    if lengths is None:
        return np.arange(first, available + 1)
    if isinstance(lengths, Iterable) and not hasattr(lengths, "shape"):
        lengths = sorted(lengths) if isinstance(lengths, Set) else list(lengths)
    values = np.atleast_1d(as_numbers("lengths", lengths))
    if values.size == 0 or values.ndim > 1:
        raise InputError("lengths must be a non-empty list of whole numbers")
    if (bad := (values != np.floor(values)) | (values < 0)).any():
        raise InputError(f"a length must be a whole number of at least 0, not {values[bad][0]:g}")
    if values.max() > available:
        raise InputError(f"length {values.max():g} is past the {available} samples")
    return np.array(list(dict.fromkeys(values.astype(int).tolist())))


def log_spaced(lengths: Int[np.ndarray, "n"], count: int) -> Int[np.ndarray, "chosen"]:
    """At most `count` of the lengths, in order and evenly on a log scale, with both ends."""
    ordered = np.sort(lengths)
    if len(ordered) <= count:
        return ordered
    wanted = np.geomspace(ordered[0] + 1, ordered[-1] + 1, count) - 1
    return np.unique(ordered[abs(ordered - wanted[:, None]).argmin(1)])


def with_dimension(result: xr.Dataset, name: str) -> xr.Dataset:
    """Undo a scalar selection such as `.sel(prompt=0)`."""
    if name in result.dims:
        return result
    shared = [key for key in ("samples", "truth") if name == "n" and key in result and not _changes(result[key])]
    return result.expand_dims(name).assign({key: result[key].drop_vars(name, errors="ignore") for key in shared})


def trajectory_variables(result: xr.Dataset, single: str | None = None) -> dict[str, Any]:
    """The checked parts of any result that holds densities and their samples, with `pdf[..., prompt, n, bin]`.

    A density that is NaN throughout is a cell that a sweep left out. Given a name as `single`, those are refused, and
    so is any dimension beyond prompt and n.
    """
    require_result(result, TRAJECTORY, "pdf", "samples", "n")
    if "prompt" not in result.variables and result["samples"].dtype.kind == "f" and "prompt" not in result.dims:
        raise InputError("the samples have been averaged over prompts; pass the result whole, or choose one with .sel")
    result = with_dimension(with_dimension(result, "prompt"), "n")
    checked, variables = _sample_variables(result, None, None), result.variables
    if not _counts_up(result, "sample"):
        raise InputError("the samples are cut or reordered, so they are no longer those behind the densities")
    as_lengths(variables["n"].values, len(checked["sample"]))
    pdf = variables["pdf"].transpose(..., "prompt", "n", "bin")
    present = ~np.isnan(pdf.values).all(-1)
    if single and pdf.ndim > 3:
        raise InputError(f"{single} has the extra dimension {pdf.dims[0]!r}; select one cell with .sel")
    if present.all():
        values = as_probabilities("pdf", pdf.values)
    elif single:
        raise InputError(f"{single} has densities that are NaN")
    else:
        values = np.full(pdf.shape, np.nan)
        values[present] = as_probabilities("pdf", pdf.values[present])
    labels = {str(name): variables[name].values for name in pdf.dims if name in variables}
    return labels | checked | {"pdf": (pdf.dims, values)}


def as_trajectory(result: xr.Dataset, single: str | None = None) -> xr.Dataset:
    return xr.Dataset(trajectory_variables(result, single), attrs=result.attrs)


def with_pdf(base: xr.Dataset, lengths: Int[np.ndarray, "n"], pdf: Float[np.ndarray, "prompt n bin"]) -> xr.Dataset:
    return at_lengths(base, lengths).assign(pdf=(("prompt", "n", "bin"), pdf))


def trajectory(
    pdf: ArrayLike, samples: Samples, *, truth: ArrayLike | None = None, lengths: Lengths | None = None
) -> xr.Dataset:
    """A trajectory from your own arrays.

    Args:
        pdf: `[n, bin]` or `[prompt, n, bin]`. Each row is the density of the sample that follows the first n.
        samples: Whole numbers, `[sample]` or `[prompt, sample]`, or a target's samples.
        truth: `[bin]`, `[prompt, bin]`, or `[prompt, n, bin]` with a row for every n from 0.
        lengths: The n of each row of `pdf`. By default N samples take N rows (n = 0..N-1) or N + 1 (n = 0..N).

    Returns:
        `pdf[prompt, n, bin]` with its `samples` and `truth`, as `extract` gives them.

    Raises:
        InputError: If a row is no density, or the rows do not match the prompts and lengths.
    """
    density = as_probabilities("pdf", pdf)
    base = as_samples(samples, truth, digits_for(density.shape[-1]))
    prompts, count = base["samples"].shape
    if density.ndim == 2:
        density = density[None]
    if density.ndim != 3 or len(density) != prompts:
        raise InputError(f"pdf must have shape [{prompts}, n, bin] for {prompts} prompts, not {np.shape(pdf)}")
    rows = density.shape[1]
    if lengths is None and rows not in (count, count + 1):
        raise InputError(f"{count} samples need {count} or {count + 1} rows of pdf, not {rows}; or give their lengths=")
    chosen = as_lengths(range(rows) if lengths is None else lengths, count)
    if len(chosen) != rows:
        raise InputError(f"pdf has {rows} rows for {len(chosen)} different lengths")
    return with_pdf(base, chosen, density)


def bin_counts(
    samples: Int[np.ndarray, "prompt sample"], lengths: Int[np.ndarray, "n"], bins: int
) -> Float[np.ndarray, "prompt n bin"]:
    """How often each bin occurs among the first n samples."""
    check_size("the bin counts", len(samples), len(lengths), bins)
    ordered, original = np.unique(lengths, return_inverse=True)
    seen = samples[:, : ordered[-1]]
    first_counted = np.searchsorted(ordered, np.arange(seen.shape[1]), side="right")
    arrivals = np.zeros((len(samples), len(ordered), bins))
    np.add.at(arrivals, (np.arange(len(samples))[:, None], first_counted, seen), 1)
    return arrivals.cumsum(1)[:, original]


def next_sample(
    samples: Int[np.ndarray, "prompt sample"], lengths: Int[np.ndarray, "n"], bins: int
) -> Float[np.ndarray, "prompt n bin"]:
    """The sample that follows the first n, as a density. NaN at the length that has none."""
    following = samples[:, np.minimum(lengths, samples.shape[1] - 1), None]
    return np.where(lengths[:, None] < samples.shape[1], following == np.arange(bins), np.nan)
