"""Each section's answer in plain words. Every one reads verdicts, and stays true when nothing was found."""

import xarray as xr

from dispersive_heads.heads.summary import head_names, members_of
from dispersive_heads.report.about_heads import site_name
from dispersive_heads.report.phrases import heads_called, listed, opening_token, spans
from dispersive_heads.stats.wording import counted, stated

EARLIER_SEARCH = "An earlier version saved this search, with intervals that are too narrow, so it is untested."
_NO_TERM = "No single term is shown to be needed, perhaps because the others can stand in for it."
_DOSE = {
    "no dispersive heads": "There are no dispersive heads, so there is nothing to test.",
    "no working dose": "Whether the dispersive heads set the kernel's width is untested: the model fails at each dose.",
    "no matched control": "Whether the dispersive heads set the kernel's width is untested: no control did equal "
    "damage.",
    "not beyond a temperature": "The dispersive heads are not shown to set the kernel's width: what turning them down "
    "does to it is not told apart from making the whole prediction flatter or sharper.",
    "not beyond equal damage": "The dispersive heads are not shown to set the kernel's width: what turning them down "
    "does to it is not told apart from equal damage to other heads.",
    "widens": "Turning the dispersive heads down widens the kernel, more than a flatter prediction or equal damage "
    "does.",
    "narrows": "Turning the dispersive heads down narrows the kernel, more than a temperature or equal damage does.",
}


def on_quality(widths: xr.Dataset | None) -> str:
    if widths is None or "worse_than_silverman" not in widths:
        return "How well the model predicts these numbers is untested here."
    if widths["worse_than_silverman"].any():
        where = spans(widths, "worse_than_silverman")
        return f"The model predicts worse than a textbook method, Silverman's KDE, {where}."
    return "The model is not shown to predict worse than Silverman's KDE, which does not show that it is as good."


def on_kernel(widths: xr.Dataset) -> tuple[str, str]:
    """The verdict, and its reason."""
    if not widths["tested"]:
        return "Whether the kernel narrows is untested.", "That takes several prompts and lengths, and a null."
    if widths["narrows"].any():
        reason = "Its fitted width falls faster than it would seem to if the kernel never changed."
        return f"The kernel narrows {spans(widths, 'narrows')}.", reason
    reason = "Its fitted width does not clearly fall faster than it would seem to if the kernel never changed."
    if widths["beats_null"].any():
        reason = "Its fitted width falls, but a kernel that never changes, with one Gaussian added, accounts for that."
    return "The kernel is not shown to narrow as the list grows.", reason


def on_formula(formula: xr.Dataset) -> str:
    if not formula["tested"]:
        return "The formula is untested, because no prompt could be held out."
    if not formula["follows_account"]:
        return "The model is not shown to follow a formula made of a kernel and a pseudo-count."
    needed = [str(term).replace("_", " ") for term in formula["term"].values[formula["earns"].values]]
    terms = f"It clearly needs these terms: {listed(needed)}." if needed else _NO_TERM
    narrows = "Its kernel narrows as n grows." if formula["narrows"] else "Its kernel is not shown to narrow."
    return (
        "One formula describes part of what the model predicts on held-out prompts. It is "
        f"{stated(formula, 'distance_ratio')} times as far from the model as a KDE refitted each time. {terms} "
        f"{narrows}"
    )


def on_accounts(compared: xr.Dataset) -> str:
    def those(verdict: str) -> str:
        return listed(f"“{name.replace('_', ' ')}”" for name in compared["account"].values[compared[verdict].values])

    better = "No rival is shown to describe the model better than the plain kernel, which does not prove the kernel."
    if compared["beats_kernel"].any():
        best = compared.isel(
            account=int(compared["carried_advantage"].where(compared["beats_kernel"]).argmax("account"))
        )
        margin = stated(best, "carried_advantage", ".3f")
        better = f"The plain kernel is clearly beaten by {those('beats_kernel')}, with an advantage of up to {margin}."
    return f"{better} It does beat {those('loses_to_kernel')}." if compared["loses_to_kernel"].any() else better


def on_circuit(found: xr.Dataset) -> str:
    if not found["does_task"]:
        return "The model is not shown to do the task, so there is no circuit to find."
    if "settled" not in found:
        return EARLIER_SEARCH
    dispersive = int((found["circuit"] & (found["kind"] == "dispersive")).sum())
    closeness = (
        f"removes {stated(found, 'kl_removed', '.0%')} of the KL divergence, and " if "kl_removed" in found else ""
    )
    return (
        f"A circuit of {members_of(found)} keeps {stated(found, 'kept', '.0%')} of the gain on its own, and "
        f"{dispersive or 'none'} of its heads {'are' if dispersive > 1 else 'is'} dispersive. Keeping the gain is not "
        f"the same as reproducing the model: the circuit {closeness}gives a fitted kernel "
        f"{stated(found, 'width_ratio')} times as wide as the model's."
    )


def on_carry_over(carried: xr.Dataset) -> str:
    done = carried.isel(task=carried["does_task"].values) if "does_task" in carried else carried
    if not done.sizes["task"]:
        return "The model itself is not shown to do any of these tasks, so they do not test the circuit."
    least = done.isel(task=int(done["kept"].fillna(float("inf")).argmin("task")))
    return (
        f"Of the {counted(done.sizes['task'], 'other task')} that the model does, the circuit keeps the least of the "
        f"gain on “{least['task'].item()}”: {stated(least, 'kept', '.0%')}."
    )


def on_sweep(effects: xr.Dataset) -> str:
    site = site_name(effects)
    if effects.sizes["prompt"] == 1:
        return f"One prompt gives no intervals, so no {site} is shown to matter."
    if not (count := int(effects["confirmed"].sum())):
        return (
            f"Once chance is allowed for, no single {site} is shown to raise the loss when it alone is ablated. "
            f"On {effects.sizes['prompt']} prompts, real effects can be missed."
        )
    return (
        f"Once chance is allowed for, the loss clearly rises without {'each of ' * (count > 1)}{counted(count, site)}."
    )


def on_head_kernels(found: xr.Dataset) -> str:
    if not (count := int((found["kind"] == "dispersive").sum())):
        return "No head is dispersive."
    inside = int((found["circuit"] & (found["kind"] == "dispersive")).sum())
    those = f"The model has {counted(count, 'dispersive head')}, {inside} of them in the circuit."
    if "narrows" not in found:
        return f"{those} Whether their own kernels narrow as n grows is untested."
    if not found["narrows"].any():
        return f"{those} None has a kernel of its own that is shown to narrow as n grows."
    return f"{those} The head's own kernel narrows as n grows in {heads_called(head_names(found['narrows']))}."


def on_programs(restored: xr.Dataset | None) -> str:
    if restored is None:
        return "How well these programs stand in for their heads is untested."
    return (
        f"Lookup tables that read only the tokens restore {stated(restored, 'restored', '.0%')} of what is lost "
        f"without {heads_called(restored['program'].values.tolist())}."
    )


def on_narrowing(traced: xr.Dataset) -> tuple[str, str]:
    """Whether repeats sharpen the prediction, and what carries that."""
    if not traced["narrows"]:
        return "Repeating the same numbers is not shown to sharpen the prediction.", "So there is nothing to trace."
    cause = f"Attention to {opening_token(traced)} is not shown to be the cause."
    if "sinks" in traced["intervention"] and traced["carries"].sel(intervention="sinks"):
        share = stated(traced.sel(intervention="sinks").isel(direction=0), "carried", ".0%")
        cause = (
            f"Heads rest spare attention on {opening_token(traced)}. On {traced['width'].prompts} prompts, moving it "
            f"to the numbers in {counted(int(traced['sink_carrier'].sum()), 'chosen head')} gives {share} of that "
            "sharpening; random heads give less."
        )
    return "Repeating the same numbers does sharpen the prediction.", cause


def on_order(traced: xr.Dataset) -> str:
    if not traced["carries"]:
        return "No set of heads is shown to carry the effect of order."
    return (
        "Unlike a KDE, the model depends on the order of the samples. "
        f"{counted(int(traced['carrier'].sum()), 'head')} carry more of that than random ones do."
    )


def on_dispersion(test: xr.Dataset) -> str:
    def where(verdict: str) -> str:
        places = {"writes": "what these heads write", "looks": "where these heads look"}
        return listed(places[source] for source in test["source"].values[test[verdict].values])

    widen = "The neighbours that these heads favour are not shown to widen the model's kernel."
    if test["neighbours_widen"].any():
        widen = f"The neighbours in {where('neighbours_widen')} widen the model's kernel."
    if test["neighbours_help"].any():
        return f"{widen} Those in {where('neighbours_help')} do lower its loss."
    return f"{widen} They are not shown to lower its loss."


def on_dose(controls: xr.Dataset) -> str:
    if "dose_verdict" not in controls:
        return "Whether the dispersive heads set the kernel's width is untested: this result has no matched control."
    return _DOSE[controls["dose_verdict"].item()]


def sets_the_width(test: xr.Dataset | None, controls: xr.Dataset | None) -> bool:
    """Whether an edit of the programs, or a dose of the whole heads, shows the dispersive heads to set the width."""
    by_edit = test is not None and bool(test["neighbours_widen"].any())
    return by_edit or (controls is not None and bool(controls.get("sets_width", False)))


def on_setting_the_width(test: xr.Dataset | None, controls: xr.Dataset | None) -> str:
    if test is not None and test["neighbours_widen"].any():
        return "Taking those neighbours out narrows the model's kernel."
    if controls is not None and controls.get("sets_width", False):
        return on_dose(controls)
    dose_verdict = controls["dose_verdict"].item() if controls is not None and "dose_verdict" in controls else ""
    if test is not None or dose_verdict.startswith("not beyond"):
        return "But such heads are not shown to set the width of the model's kernel."
    return "Whether such heads set the width of the model's kernel is untested."


def on_impulse(controls: xr.Dataset) -> str:
    if "impulse_dose" not in controls:
        return "The response to one sample is untested in this result."
    model = controls.isel(run=0).sel(n=controls["n"].max())
    return (
        f"After {int(model['n'])} uniform samples, the response has a total weight of {stated(model, 'impulse_mass')}, "
        "on a scale where ignoring the samples gives 0 and a KDE gives 1."
    )


def on_links(correlation: xr.Dataset | None, slopes: xr.Dataset | None) -> str:
    sentences = []
    if correlation is not None and "stands_out" in correlation and correlation["leading_correlation"].count():
        follow = head_names(correlation["stands_out"])
        sentences.append(
            f"The activity of {counted(len(follow), 'head')} follows the kernel beyond what the input explains."
            if follow
            else "No head's activity is shown to follow the kernel beyond what the input explains."
        )
    if slopes is not None and slopes["p"].count():
        count = int(slopes["significant"].sum())
        sentences.append(
            f"Small doses of {counted(count, 'head')} move the fitted kernel. That does not show that they set it, "
            "because any head that sharpens the whole prediction would do so too."
            if count
            else "No head is shown to move the fitted kernel under small doses."
        )
    return " ".join(sentences) or "The link between the heads' activity and the kernel is untested."
