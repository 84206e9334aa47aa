"""Paired differences between results that were measured on the same prompts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
import xarray as xr
from jaxtyping import Float

from dispersive_heads.density.kernel import log_width
from dispersive_heads.errors import InputError, one_of, require_result
from dispersive_heads.heads.ablate.faithfulness import SHARES
from dispersive_heads.heads.ablate.loss import Loss, loss_measure
from dispersive_heads.heads.settings import differences
from dispersive_heads.io.identity import differing_entry, differing_inputs
from dispersive_heads.provenance import library_versions
from dispersive_heads.stats.intervals import (
    Estimate,
    jackknife_interval,
    known_mean,
    mean_interval,
    p_from_interval,
    with_interval,
)
from dispersive_heads.stats.significance import FALSE_DISCOVERY_RATE, q_values
from dispersive_heads.stats.wording import counted, stated

# Prompts that agree exactly make any trifle significant, even one that is only rounding.
LEAST_DIFFERENCE = 1e-4


def compare(results: Mapping[str, xr.Dataset], *, baseline: str | None = None) -> xr.Dataset:
    """How two or more sweeps, or searches, differ: base against instruct, checkpoints, formats or ablation methods.

    Each difference is taken on the same prompt and then averaged, which removes the noise that the results
    share. The intervals cover the choice of prompts, but not that of the donors or of a circuit's heads.

    A difference is due to everything in which the results differ, so read `differences` before you name its cause.
    Two models often start their prompts with different BOS tokens, for example. Comparing head by head assumes that the
    heads correspond, as they do within a training run or after fine-tuning. If the models differ in their numbers of
    layers or heads, only their clean runs are compared.

    Args:
        results: By name, results of `sweep`, of `patch_paths` or of `find_heads`. All must be of one kind and hold the
            same samples. Sweeps are compared at the lengths and in the measures that they share.
        baseline: The name of the result that is subtracted from the others; by default the first.

    Returns:
        A Dataset whose dimension `variant` lists the others. The attribute `differences` names, one to a line, every
        recorded setting that differs, and `summary` states the comparison in words.

        For sweeps, `difference[variant, layer, head, measure]` is `effect` less `baseline_effect`, with its interval.
        `differs` marks those that are above rounding noise and pass false-discovery control (`q`) over the heads. A
        head that is `broken` in either sweep, or was not ablated in both, has no difference.
        `clean_difference[variant, quantity]` compares the models with nothing ablated, in `loss` and `log_width`.

        For searches, `difference[variant, quantity]` is `value` less `baseline_value`, for the loss, the gain and the
        circuit's shares. `shared_heads`, `gained_heads` and `dropped_heads` count how the circuits overlap, and the
        mask `shared[variant, layer, head]` marks the heads in both.

    Raises:
        InputError: If there are fewer than two results, if they are of different kinds, if their samples or truths
            differ, or if they share no length.
    """
    if not isinstance(results, Mapping) or isinstance(results, xr.Dataset) or len(results) < 2:
        raise InputError('compare takes two or more results by name, such as {"base": a, "instruct": b}')
    if not all(isinstance(name, str) for name in results):
        raise InputError(f"the results' names must be text, not {list(results)}")
    baseline = next(iter(results)) if baseline is None else one_of("baseline", baseline, results)
    named = {baseline: results[baseline]} | dict(results)
    kinds = {name: _kind(name, each) for name, each in named.items()}
    if len(set(kinds.values())) > 1:
        raise InputError(f"cannot compare {' with '.join(f'{kind} ({name})' for name, kind in kinds.items())}")

    are_sweeps = "change" in named[baseline]
    shared = _at_shared_labels(named) if are_sweeps else named
    base, *others = shared.values()
    for name, other in shared.items():
        _require_same_samples(baseline, base, name, other)
    parts = [(_of_clean_runs if are_sweeps else _of_searches)(base, other) for other in others]
    if all(_same_sites(base, other) for other in others):
        by_site = [(_of_sites if are_sweeps else _of_circuits)(base, other) for other in others]
        parts = [xr.merge(pair, join="exact", compat="equals") for pair in zip(parts, by_site, strict=True)]

    compared = xr.concat(parts, "variant", data_vars="all", coords="minimal", compat="equals", join="outer")
    compared = compared.assign_coords(variant=list(named)[1:])
    compared.attrs = {"baseline": baseline, "differences": "\n".join(differences(named))}
    compared.attrs |= {"over": base.attrs.get("over", "heads"), "versions": library_versions()}
    if are_sweeps:
        compared.attrs["lengths"] = base["n"].values
    return compared.assign_attrs(summary=_summary(compared))


def _kind(name: str, result: xr.Dataset) -> str:
    expected = f"a sweep, a path patch or a search as {name!r}"
    if "change" in require_result(result, expected):
        require_result(result, expected, "samples", "clean_pdf", "clean_width", "broken", "noise_floor")
        if not {"measure", "prompt", "n"} <= set(result["change"].dims):
            raise InputError(f"{name} has lost a dimension to a selection; pass it whole, or select with a list")
        return "a path patch" if "sender" in result.dims else f"a sweep over {result.attrs.get('over', 'heads')}"
    if not require_result(result, expected, "circuit", "does_task")["does_task"]:
        raise InputError(f"the search {name} found no clear gain, so it has no circuit; compare sweeps instead")
    if "by_prompt" not in result:
        raise InputError(f"the search {name} holds no values for each prompt; run find_heads again")
    return "a search"


def _at_shared_labels(sweeps: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    shared = {}
    for dimension in ("n", "measure", "sender", "input"):
        if all(dimension in each.dims for each in sweeps.values()):
            labels = [each.indexes[dimension] for each in sweeps.values()]
            shared[dimension] = reduce(lambda ours, theirs: ours.intersection(theirs, sort=False), labels).to_numpy()
            if not len(shared[dimension]):
                raise InputError(f"the results have no {'length' if dimension == 'n' else dimension} in common")
    return {name: each.sel(shared) for name, each in sweeps.items()}


def _require_same_samples(baseline: str, base: xr.Dataset, name: str, other: xr.Dataset) -> None:
    inputs = (each[[key for key in ("samples", "truth") if key in each]] for each in (base, other))
    difference = differing_inputs(*inputs) or differing_entry(base.attrs, other.attrs, ["value_range"])
    if difference or base.sizes["bin"] != other.sizes["bin"]:
        raise InputError(
            f"{baseline} and {name} differ in their prompts ({difference or 'other digits'}), so no difference is "
            "paired; run both on the same samples"
        )


def _same_sites(base: xr.Dataset, other: xr.Dataset) -> bool:
    return all(np.array_equal(base[name], other[name]) for name in ("layer", "head") if name in base.coords)


def _of_clean_runs(base: xr.Dataset, other: xr.Dataset) -> xr.Dataset:
    loss = Loss.of(base)

    def per_prompt(sweep: xr.Dataset) -> Float[np.ndarray, "quantity prompt"]:
        log_widths = log_width(sweep["clean_width"].transpose("prompt", "n").values)
        return np.stack(
            [loss.per_prompt(sweep["clean_pdf"].transpose("prompt", "n", "bin").values), log_widths.mean(-1)]
        )

    estimate = mean_interval(per_prompt(other) - per_prompt(base))
    return xr.Dataset(with_interval("clean_difference", ("quantity",), estimate), {"quantity": ["loss", "log_width"]})


def _of_sites(base: xr.Dataset, other: xr.Dataset) -> xr.Dataset:
    broken = base["broken"] | other["broken"]
    # A cell counts only if both sweeps have it, so that the two effects are means over the same cells.
    paired = base["change"].notnull() & other["change"].notnull() & ~broken
    cells = [each["change"].where(paired).transpose(*broken.dims, "measure", "prompt", "n") for each in (base, other)]
    before, after = (known_mean(each.values) for each in cells)
    estimate, dims = mean_interval(after - before), (*map(str, broken.dims), "measure")

    p = p_from_interval(estimate.value, estimate.high, (~np.isnan(after)).sum(-1))
    q = np.stack([q_values(of_measure) for of_measure in np.moveaxis(p, -1, 0)], -1)
    floor = (base["noise_floor"] + other["noise_floor"]).fillna(0).values.clip(LEAST_DIFFERENCE)
    values = {"effect": known_mean(after), "baseline_effect": known_mean(before)}
    values |= {"q": q, "differs": _differs(estimate, q, floor)}
    variables = with_interval("difference", dims, estimate) | {name: (dims, each) for name, each in values.items()}
    return xr.Dataset(variables, {name: base[name].values for name in dims}).assign(broken=broken)


def _differs(estimate: Estimate, q: np.ndarray, floor: np.ndarray | float) -> np.ndarray:
    excludes_zero = (estimate.low > 0) | (estimate.high < 0)
    return excludes_zero & (q <= FALSE_DISCOVERY_RATE) & (abs(estimate.value) > floor)


def _of_searches(base: xr.Dataset, other: xr.Dataset) -> xr.Dataset:
    """The jackknife serves means and shares alike. For a mean it gives the same interval as `mean_interval`."""
    quantities = [name for name in base["quantity"].values.tolist() if name in other["quantity"].values]
    before, after = (_with_each_left_out(each["by_prompt"], quantities) for each in (base, other))
    change, prompts = after - before, len(after) - 1
    estimate = jackknife_interval(change[0], change[1:], prompts)
    # A share of a gain that may be zero could be anything, and then so could its difference from another.
    unbounded = [name for name in SHARES if name in quantities and np.isinf(base[f"{name}_low"] + other[f"{name}_low"])]
    bounded = np.array([name not in unbounded for name in quantities])
    low, high = np.where(bounded, estimate.low, -np.inf), np.where(bounded, estimate.high, np.inf)
    estimate = replace(estimate, low=low, high=high)
    q = q_values(p_from_interval(estimate.value, estimate.high, prompts))
    values = {
        "value": after[0],
        "baseline_value": before[0],
        "q": q,
        "differs": _differs(estimate, q, LEAST_DIFFERENCE),
    }
    variables = with_interval("difference", ("quantity",), estimate)
    return xr.Dataset(variables | {name: ("quantity", each) for name, each in values.items()}, {"quantity": quantities})


def _with_each_left_out(by_prompt: xr.DataArray, quantities: list[str]) -> Float[np.ndarray, "1+prompt quantity"]:
    """Each quantity over all the prompts, and then without each prompt in turn."""

    def means(name: str) -> Float[np.ndarray, "1+prompt"]:
        values = by_prompt.sel(quantity=name).values
        known, total = ~np.isnan(values), np.nansum(values)
        return np.append(total / known.sum(), (total - np.nan_to_num(values)) / (known.sum() - known))

    return np.stack([means(name) / means(SHARES[name]) if name in SHARES else means(name) for name in quantities], -1)


def _of_circuits(base: xr.Dataset, other: xr.Dataset) -> xr.Dataset:
    before, after = base["circuit"].drop_attrs(), other["circuit"].drop_attrs()
    overlap = {"shared_heads": before & after, "gained_heads": ~before & after, "dropped_heads": before & ~after}
    return xr.Dataset({name: mask.sum() for name, mask in overlap.items()} | {"shared": before & after})


def _summary(compared: xr.Dataset) -> str:
    baseline, settings = compared.attrs["baseline"], compared.attrs["differences"].splitlines()
    lines = ["The results differ in these settings:" if settings else "The results have the same recorded settings."]
    lines += [f"- {line}" for line in settings]
    for name in compared["variant"].values:
        one = compared.sel(variant=name)
        lines.append(
            f"{name} less {baseline}: {_about_sweeps(one) if 'clean_difference' in one else _about_searches(one)}"
        )
    return "\n".join(lines)


def _about_sweeps(one: xr.Dataset) -> str:
    clean = stated(one.sel(quantity="loss"), "clean_difference", ".3f")
    prompts = counted(one["clean_difference"].attrs["prompts"], "prompt")
    sentence = f"on {prompts}, the loss with nothing ablated differs by {clean} nats."
    if "difference" not in one:
        return f"{sentence} The models differ in shape, so their heads are not compared."
    loss = one.sel(measure=loss_measure(one))
    found, tested = int(loss["differs"].sum()), int(loss["difference"].notnull().sum())
    return f"{sentence} The effect on the loss is shown to differ for {found} of the {tested} that were compared."


def _about_searches(one: xr.Dataset) -> str:
    gain, kept = stated(one.sel(quantity="gain"), "difference"), stated(one.sel(quantity="kept"), "difference", ".0%")
    prompts = counted(one["difference"].attrs["prompts"], "prompt")
    sentence = f"on {prompts}, the gain differs by {gain} nats, and the share that the circuit keeps by {kept}."
    if "shared" not in one:
        return f"{sentence} The models differ in shape, so their heads are not compared."
    shared, gained, dropped = (int(one[f"{each}_heads"]) for each in ("shared", "gained", "dropped"))
    return f"{sentence} Its circuit has {shared} of the baseline's heads, adds {gained} and drops {dropped}."
