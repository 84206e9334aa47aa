"""Each head's kernel, measured where it looks and in what it writes, and the kind of head that this makes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dispersive_heads.density import targets
from dispersive_heads.density.samples import bins_for
from dispersive_heads.errors import InputError, whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.describe import profiles
from dispersive_heads.heads.describe.classify import classify
from dispersive_heads.heads.describe.layers import paths_or_reason
from dispersive_heads.heads.describe.observe import Observations, observe
from dispersive_heads.heads.describe.tally import FOLDS, Tally
from dispersive_heads.heads.describe.trends import with_trends
from dispersive_heads.lens import open_probe
from dispersive_heads.progress import progress_bar
from dispersive_heads.provenance import recorded
from dispersive_heads.stats.intervals import Estimate, jackknife_interval, with_interval
from dispersive_heads.stats.streams import stream
from dispersive_heads.task import Task
from dispersive_heads.torch_state import standard_torch

BANDS = (8, 16, 32, 64)
HEAD = ("layer", "head")
CHANNEL_LABELS = ("source", "role", "place")


@standard_torch()
def head_kernels(
    model: Any,
    *,
    prompts: int = 96,
    digits: int = 2,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Each head's kernel, in where it looks and in what it writes, and the kind of head that this makes it.

    The prompts are uniform over the whole domain, so that no offset is confounded with position or with being typical.
    A head could behave otherwise on a narrow target, and having a kernel does not show that the task uses it.

    Args:
        prompts: How many to draw, each of 65 samples; at least 8.
        seed: Draws them, and the permutations of the tests.
        model, digits, format, memory_gb, progress: As in `extract`.

    Returns:
        `profile[layer, head, channel, offset]` and its statistics; each head's `kind`, its graded `dispersion` and
        whether the intervals have `settled` the kind; and the `samples`. A channel is a `source` (looks or writes), the
        `role` of the query token and a digit `place`.

        Where a head's direct effect is undefined, as in a model that normalises the stream after every block, the
        writing channels are NaN and the attribute `writes_undefined` says why. Each `kind` then rests on where the head
        looks, and none is `settled`. A layer with no softmax attention has NaN, and the kind `"none"`.

    Raises:
        InputError: As `extract`.
    """
    everywhere = targets.uniform(0, bins_for(digits), digits=digits)
    count = whole_number("prompts", prompts, least=FOLDS)
    task = Task.drawn(everywhere, "head kernels", count, lengths=BANDS, format=format, seed=seed)
    with open_probe(model, replace(task, lengths=(1,)), memory_gb=memory_gb) as opened:
        lengths = np.array([n for n in BANDS if n < opened.room])
        if not len(lengths):
            raise InputError(f"the model's context window holds fewer than {BANDS[0] + 1} samples")
        probe = opened.on(task.values[:, : lengths[-1] + 1], [])
        paths, undefined = paths_or_reason(probe, by_key=True)
        with progress_bar("head kernels", prompts, "prompt", progress) as bar:
            seen = observe(probe, lengths, paths, bar.update)
    described = _describe(seen, lengths, prompts, seed)
    measured = described.isel(channel=(described["source"] == "looks").values) if undefined else described
    result = with_trends(classify(measured))
    if undefined:
        result = _filled(result.drop_vars(CHANNEL_LABELS), channel=described["channel"].values)
        result = result.assign_coords({name: described[name] for name in CHANNEL_LABELS})
        result["settled"][:] = False
    result = _filled(result.assign_coords(layer=probe.adapter.attention_layers), layer=np.arange(probe.adapter.layers))
    result["samples"] = probe.task.samples["samples"]
    provenance = opened.provenance | {"task": replace(task, lengths=tuple(lengths.tolist())).record}
    return recorded(result, provenance, prompts=prompts).assign_attrs(undefined, seed=seed)


def _filled(result: xr.Dataset, **labels: np.ndarray) -> xr.Dataset:
    """With these labels too, at which nothing was measured."""
    blanks = {name: {"b": False, "U": ""}.get(each.dtype.kind, np.nan) for name, each in result.items()}
    filled = result.reindex(labels, fill_value=blanks | {"kind": "none"})
    return filled.assign({name: filled[name].astype(str) for name, blank in blanks.items() if blank == ""})


def _describe(seen: Observations, lengths: np.ndarray, prompts: int, seed: int) -> xr.Dataset:
    roles, band = list(seen.looks), seen.band
    on_numbers, on_sink = seen.on_numbers.cpu().double().numpy(), seen.on_sink.cpu().double().numpy()
    counted, in_band = band >= 0, band[:, None] == np.arange(len(lengths))
    channels = []
    for source, tallies in (("looks", seen.looks), ("writes", seen.writes)):
        for role, tally in tallies.items():
            attention = seen.attention_tallied(source, role).cpu().double().numpy()
            mass, mass_by_n = attention[..., counted].mean(-1), attention @ (in_band / in_band.sum(0))
            for place in tally.places:
                # Looks are in shares of the head's attention; writes are in logits per query.
                unit = 10.0 ** -(place + 1) if source == "looks" else 1.0
                channel = _channel(tally, place, unit * mass, unit * mass_by_n, source, prompts)
                channels.append(channel.assign_coords(source=source, role=role, place=place))
    result = xr.concat(channels, "channel", data_vars="all", coords="all", compat="equals", join="exact")
    result = result.transpose(*HEAD, "channel", ...)

    rng, dims = stream(seed, "relabelling"), (*HEAD, "channel")
    matrix, profile = result["matrix"].values, result["profile"].values
    fitted, curve = profiles.fit_profile(profile)
    result = result.assign({f"profile_{name}": (dims, values) for name, values in fitted.items()})
    return result.assign(
        peak=(dims, profiles.at(profile, 0)),
        neighbours=(dims, profiles.weaker_neighbour(profile)),
        symmetry=(dims, profiles.symmetry(profile)),
        share_at_zero=(dims, profiles.share_at_zero(profile)),
        neighbour_p=(dims, profiles.neighbour_p(matrix, rng)),
        exact_p=(dims, profiles.match_p(matrix, rng)),
        number_mass=((*HEAD, "query_role"), on_numbers[..., counted].mean(-1)),
        sink_mass=((*HEAD, "query_role"), on_sink[..., counted].mean(-1)),
        profile_fit=((*dims, "offset"), curve),
    ).assign_coords(
        layer=np.arange(len(matrix)),
        head=np.arange(matrix.shape[1]),
        channel=[f"{each.source.item()} at {each.role.item()}, place {each.place.item()}" for each in channels],
        query_role=roles,
        offset=profiles.OFFSETS,
        number_offset=profiles.NUMBER_OFFSETS,
        n=lengths,
    )


def _channel(
    tally: Tally, place: int, scale: np.ndarray, scale_by_n: np.ndarray, source: str, prompts: int
) -> xr.Dataset:
    totals = tally.place_totals(place)
    by_n = totals.sum(3)
    pooled = _ratio(by_n.sum(3), np.full((1, 1), float(source == "looks")))

    def profile_by_n(sums: np.ndarray) -> np.ndarray:
        return profiles.profile_of(_ratio(sums, pooled[:, :, None])) * scale_by_n[..., None]

    def narrowing(sums: np.ndarray) -> np.ndarray:
        width = profiles.profile_width(profile_by_n(sums))
        return width[..., 0] - width[..., -1]

    def peak_growth(sums: np.ndarray) -> np.ndarray:
        peak = profiles.at(profile_by_n(sums), 0)
        return peak[..., -1] - peak[..., 0]

    def profile(sums: np.ndarray) -> np.ndarray:
        return profiles.profile_of(_ratio(sums.sum(3), pooled)) * scale[..., None]

    left_out = [by_n - totals[:, :, :, fold] for fold in range(FOLDS)]

    def estimate(statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        return jackknife_interval(statistic(by_n), np.array([*map(statistic, left_out)]), prompts)

    whole, carry = _whole_number(tally, place)
    return xr.Dataset(
        {
            "matrix": ((*HEAD, "digit", "other_digit"), pooled * scale[..., None, None]),
            "profile": ((*HEAD, "offset"), profile(by_n)),
            "profile_left_out": (("fold", *HEAD, "offset"), np.array([*map(profile, left_out)]), {"prompts": prompts}),
            "profile_by_n": ((*HEAD, "n", "offset"), profile_by_n(by_n)),
            "width_by_n": ((*HEAD, "n"), profiles.profile_width(profile_by_n(by_n))),
            **with_interval("narrowing", HEAD, estimate(narrowing)),
            **with_interval("peak_growth", HEAD, estimate(peak_growth)),
            "number_profile": ((*HEAD, "number_offset"), whole * scale[..., None]),
            "decade_carry": (HEAD, carry),
        }
    )


def _ratio(totals: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    sums, exposure = totals
    return np.where(exposure > 1e-20, sums / np.maximum(exposure, 1e-20), otherwise)


def _whole_number(tally: Tally, place: int) -> tuple[np.ndarray, np.ndarray]:
    """Given with the last digit place, where the whole of both numbers is known; NaN elsewhere."""
    if tally.by_number is None or place != tally.known - 1:
        shape = tally.by_place[place].shape[1:3]
        return np.full((*shape, len(profiles.NUMBER_OFFSETS)), np.nan), np.full(shape, np.nan)
    by_layer = [
        profiles.number_profile(*layer.cpu().double().numpy())
        for layer in tally.by_number.unflatten(-1, (100, 100)).unbind(1)
    ]
    return np.array([each[0] for each in by_layer]), np.array([each[1] for each in by_layer])
