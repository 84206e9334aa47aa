"""Sentences about controls, correlations and dose slopes. Each stays true when nothing was found."""

import numpy as np
import xarray as xr

from dispersive_heads.stats.wording import counted, stated

MOST_NAMED = 5

_VERDICTS = {
    "widens": "So turning these heads down widens the kernel, beyond flatter logits and beyond equal damage.",
    "narrows": "So turning these heads down narrows the kernel, beyond flatter logits and beyond equal damage.",
    "not beyond a temperature": "So their effect on the width is not told apart from a change of temperature.",
    "not beyond equal damage": "So their effect on the width is not told apart from that of equal damage elsewhere.",
    "no matched control": "That control does less damage, so whether these heads set the width is untested.",
}


def about_dose(controls: xr.Dataset) -> str:
    heads = controls.sel(group="dispersive")
    if not heads["group_size"]:
        return "There are no dispersive heads to scale."
    subject = f"the {counted(int(heads['group_size']), 'dispersive head')}"
    if "dose_verdict" not in controls:
        return (
            f"Untested: whether {subject} set the width. This result has no control that does equal damage, and does "
            "not say at which doses the model still works. Run kernel_controls again."
        )
    uniform, prompts = f"{float(controls['uniform_loss']):.2f}", controls["dose_loss_change"].prompts
    if controls["dose_verdict"] == "no working dose":
        return (
            f"Untested: whether {subject} set the width. On {prompts} prompts, there is no dose below 1 at which the "
            f"model is clearly better than the uniform density ({uniform} nats) under both them and their control."
        )
    clean, dose = heads.sel(dose=1), float(controls["verdict_dose"])
    dosed, control = heads.sel(dose=dose), controls.sel(group="equal damage", dose=dose)
    others = counted(int(control["dosed_heads"]), "other head")
    return (
        f"Scaling {subject} to a dose of {dose:g}, the strongest tried at which the model still beats the uniform "
        f"density ({uniform} nats), changes the loss from {float(clean['dose_loss']):.2f} nats by "
        f"{stated(dosed, 'dose_loss_change', '+.2f')} on {prompts} prompts. It changes the fitted width from "
        f"{float(clean['dose_width']):.1f} bins by {stated(dosed, 'dose_width_change', '+.1f')}. Fitted with a free "
        f"temperature, the width differs by {stated(dosed, 'width_beyond_temperature', '+.1f')} from what a change of "
        "temperature alone would give. "
        f"Ablating {others}, chosen on other prompts to do equal damage, changes the "
        f"loss by {stated(control, 'dose_loss_change', '+.2f')} and gives a difference of "
        f"{stated(control, 'width_beyond_temperature', '+.1f')}. {_VERDICTS[controls['dose_verdict'].item()]}"
    )


def about_impulse(controls: xr.Dataset) -> str:
    if "impulse_dose" not in controls:
        return (
            "Untested: the response to one sample. This result measured it in a way that understates the mass and "
            "the width of wide kernels. Run kernel_controls again."
        )
    model, dosed = (controls.sel(run=run, n=controls["n"].max()) for run in controls["run"].values)
    sentence = (
        f"On {controls['impulse_mass'].prompts} prompts of {int(model['n'])} uniform samples, the response has a total "
        f"weight of {stated(model, 'impulse_mass')}. That counts the numbers within {int(model['impulse_reach'])} bins "
        "of the sample, beyond which it is lost in noise, and those that share its last digit."
    )
    if model["impulse_width"].notnull():
        sentence += f" Within that reach, the response is {stated(model, 'impulse_width', '.1f')} bins wide."
    if dosed["impulse_mass"].notnull():
        sentence += (
            f" With the dispersive heads at a dose of {float(dosed['impulse_dose']):g}, the weight is "
            f"{stated(dosed, 'impulse_mass')} within {int(dosed['impulse_reach'])} bins."
        )
    return sentence


def _named(result: xr.Dataset, chosen: str, value: str, style: str) -> str:
    """The chosen heads with the largest values, as in "head 10.2 at -0.41 (95% interval -0.50 to -0.32)"."""
    heads = result[[chosen, value, f"{value}_low", f"{value}_high"]].stack(pair=("layer", "head"))
    heads = heads.isel(pair=np.flatnonzero(heads[chosen].values))
    leaders = [heads.isel(pair=index) for index in np.argsort(-abs(heads[value].values))[:MOST_NAMED]]
    return ", ".join(f"head {int(one['layer'])}.{int(one['head'])} at {stated(one, value, style)}" for one in leaders)


def about_correlation(found: xr.Dataset) -> str:
    """For the correlations of `head_activity`."""
    against = f"the fitted {found.against.replace('_', ' ')}"
    if "placebo_p" not in found:
        return (
            f"Untested: the correlations between head activity and {against}. They were not set against placebos, "
            "so a head that only mirrors its input passes as significant. Run correlate again."
        )
    if not found["leading_correlation"].count():
        return f"There is nothing to correlate: {against} is not identified, or does not vary beyond the covariates."
    count, tested = int(found["stands_out"].sum()), counted(int(found["leading_correlation"].count()), "head")
    named = f" The strongest partial rank correlations: {_named(found, 'stands_out', 'leading_correlation', '+.2f')}."
    return (
        f"On {found.prompts} prompts, the activity of {count} of {tested} follows {against} in a way that "
        f"stands out from {found.placebos} placebo rules that see only the samples.{named if count else ''} "
        "A head that does not stand out is not told apart from the input. The test misses weak links: it takes a "
        f"correlation of about {float(found['detectable_among_all'].max()):.2f} to be found four times in five. A "
        "head's direct effect on the logits is not counted as activity, since it is part of the prediction itself."
    )


def about_slopes(slopes: xr.Dataset) -> str:
    against = f"the fitted {slopes.against.replace('_', ' ')}"
    if not slopes["p"].count():
        return f"Untested: the heads' slopes on {against}, which too few prompts identify."
    count, dosed = int(slopes["significant"].sum()), counted(int(slopes["dosed"].sum()), "head")
    named = f" The steepest slopes of its logarithm on the dose: {_named(slopes, 'significant', 'slope', '+.2f')}."
    return (
        f"Under small random doses on {int(slopes['prompts_used'])} prompts, {count} of "
        f"{dosed} clearly change {against} by more than {slopes.least_slope:.0%} per unit of "
        f"dose.{named if count else ''} A negative slope means that turning the head up makes it smaller. A slope of "
        f"{float(slopes['detectable_among_all']):.2f} is large enough to be found four times in five. The slopes come "
        f"from gradients; as a check, the real changes were {stated(slopes, 'realised_share')} times those predicted."
    )
