"""Sentences about sweeps and the search. Each stays true when nothing was found."""

import numpy as np
import xarray as xr

from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.heads.summary import head_names
from dispersive_heads.report.phrases import by_attribution, heads_called, listed
from dispersive_heads.stats.wording import counted, stated

NAMED_LEADERS, MOST_NAMED = 3, 8
_SITES = {"heads": "head", "mlps": "MLP", "layers": "attention layer"}


def site_name(effects: xr.Dataset) -> str:
    return _SITES[effects.attrs.get("over", "heads")]


def leaders(effects: xr.Dataset, count: int) -> str:
    """A sweep's first ranks, as in "head 10.2, by 0.110 (95% interval 0.080 to 0.140)"."""
    loss, named = effects.sel(measure=loss_measure(effects)), []
    for rank in range(1, min(count, int(effects["rank"].max())) + 1):
        at = dict(zip(effects["rank"].dims, np.argwhere(effects["rank"].values == rank)[0], strict=True))
        named.append(
            f"{site_name(effects)} {'.'.join(map(str, at.values()))}, by {stated(loss.isel(at), 'effect', '.3f')}"
        )
    return "; ".join(named)


def about_sweep(effects: xr.Dataset) -> str:
    site, prompts = site_name(effects), effects.sizes["prompt"]
    ending = ""
    if broken := int(effects["broken"].sum()):
        ending = f" Left unranked, since the output breaks without them: {counted(broken, site)}."
    if prompts == 1:
        return f"This sweep has one prompt, which gives no intervals, so no {site} is ranked.{ending}"
    tried = counted(int(effects["exact"].sum()), site)
    if effects["rank"].isnull().all():
        return f"Of {tried} ablated one at a time, {prompts} prompts show none that clearly raises the loss.{ending}"

    confirmed = ", ".join(".".join(map(str, at)) for at in np.argwhere(effects["confirmed"].values))
    verdict = f"these remain: {site}s {confirmed}" if confirmed else "none remains, so they may be chance"
    return (
        f"Of {tried} ablated one at a time on {prompts} prompts, the largest rises over the clean loss whose intervals "
        f"exclude zero are, in nats: {leaders(effects, NAMED_LEADERS)}. "
        f"At a false-discovery rate of 5% over all of them, {verdict}.{ending}"
    )


def about_search(found: xr.Dataset) -> str:
    if "settled" in found:
        return found.attrs["summary"]
    return (
        "Untested, because an earlier version saved this search, with intervals that are too narrow and a looser rule "
        f"for calling a head dispersive: {found.attrs['summary']}"
    )


def about_beating_uniform(found: xr.Dataset) -> str:
    """Empty where the search did not record the uniform guess's loss."""
    if "uniform_loss" not in found or not found["does_task"]:
        return ""
    return (
        f"On the {found.judging_prompts} prompts that judge the circuit below, the model's loss is "
        f"{float(found['loss']):.2f} nats, against {float(found['uniform_loss']):.2f} for a uniform guess; attention "
        f"lowers it by {stated(found, 'gain')}."
    )


def about_extremes(found: xr.Dataset) -> str:
    """What the smallest set of leaders keeps, and the head that works most against the task."""
    fewest, attribution = found.isel(size=0), found["attribution"]
    heads, kept = counted(int(fewest["size"]), "leading head"), stated(fewest, "kept_by_size", ".0%")
    text = f"With only {heads}, {kept} of the gain is kept."
    if not (hurting := by_attribution(found, attribution < 0)):
        return text
    return (
        f"{text} The lowest attribution, {float(attribution.min()):.3f} nats, is that of head {hurting[-1]}, which by "
        "this estimate works against the task."
    )


def about_faithfulness(found: xr.Dataset) -> str:
    """The width at each length, and the curves against size in one number each."""
    lengths = found["length"].values.tolist()
    ratios = listed(f"{stated(found.sel(length=n), 'width_ratio_by_n')} at n = {n}" for n in lengths)
    text = f"The width of the circuit's kernel over the model's is {ratios}."
    if "kept_area" not in found:
        return text
    return (
        f"{text} Averaged over all sizes of set, on the figure's logarithmic axis, the leading heads keep "
        f"{stated(found, 'kept_area', '.0%')}, their removal costs {stated(found, 'lost_area', '.0%')}, and they "
        f"remove {stated(found, 'kl_removed_area', '.0%')} of the KL divergence."
    )


def about_kinds(found: xr.Dataset) -> str:
    dispersive, induction = (found["kind"] == kind for kind in ("dispersive", "induction"))
    real = found["kind"] != "none"
    looks = int((dispersive & found["evidence"].str.startswith("looks")).sum())
    text = (
        f"Of {int(real.sum())} heads, {int(dispersive.sum())} are dispersive ({looks} mainly in where they look, "
        f"{int(dispersive.sum()) - looks} in what they write) and {int(induction.sum())} match exactly."
    )
    if "settled" not in found:
        return text
    unsettled = head_names(real & ~found["settled"])
    which = heads_called(unsettled) if len(unsettled) <= MOST_NAMED else counted(len(unsettled), "head")
    return f"{text} On {found['dispersion'].prompts} prompts, the kind is borderline for {which}."


def about_narrowing(found: xr.Dataset) -> str:
    if not (count := int((found["kind"] == "dispersive").sum())):
        return "With no dispersive head, there is no head's kernel that could narrow."
    if "narrows" not in found:
        return "Whether the heads' own kernels narrow is untested in this search."

    def those(name: str) -> str:
        return heads_called(head_names(found[name]))

    shortest, longest = found["n"].values[[0, -1]]
    return (
        f"From contexts of up to {shortest} samples to those of up to {longest}, on {found['narrowing'].prompts} "
        f"prompts and at a false-discovery rate of 5%, {int(found['grows'].sum())} of the {count} dispersive heads' "
        f"kernels grow taller. Narrower: {those('narrows')}. Wider: {those('widens')}."
    )
