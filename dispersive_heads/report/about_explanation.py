"""Sentences about what the heads compute. Each stays true when nothing was found."""

import xarray as xr

from dispersive_heads.heads.summary import head_names
from dispersive_heads.report.phrases import heads_called
from dispersive_heads.stats.wording import counted, stated

_SOURCES = {"writes": "what they write", "looks": "where they look"}


def about_restored(restored: xr.Dataset) -> str:
    names = restored["program"].values.tolist()
    text = (
        f"Programs that read only the tokens stand in for {heads_called(names)}. On "
        f"{restored['restored'].prompts} new prompts they remove {stated(restored, 'restored', '.0%')} of the "
        f"{stated(restored.sel(run='mean-ablated'), 'kl')} nats of KL divergence that mean-ablating those heads causes."
    )
    if "restored_of_averaged" not in restored:
        return text
    share = stated(restored, "restored_of_averaged", ".0%")
    return f"{text} Of the divergence from the model averaged over {restored.orders} orders, they remove {share}."


def about_dispersion(test: xr.Dataset) -> str:
    kernel = test.sel(origin="measured", quantity="kernel_width")
    sentences = [
        f"With programs for the dispersive heads, on {test['loss_change'].prompts} new prompts, the core "
        f"formula's kernel is {stated(kernel.sel(edit='none'), 'number', '.1f')} bins wide."
    ]
    for source, part in _SOURCES.items():
        verdicts, removed, control = test.sel(source=source), f"{source} no neighbours", f"{source} control"
        widens = "widen" if verdicts["neighbours_widen"] else "are not shown to widen"
        helps = "They do lower" if verdicts["neighbours_help"] else "They are not shown to lower"
        sentences.append(
            f"Taking the neighbours out of {part} multiplies that by {stated(kernel.sel(edit=removed), 'factor')} and "
            f"changes the loss by {stated(test.sel(edit=removed), 'loss_change', '+.3f')} nats; a scrambled edit "
            f"of equal size gives {stated(kernel.sel(edit=control), 'factor')} and "
            f"{stated(test.sel(edit=control), 'loss_change', '+.3f')}. Against that control, the width is "
            f"{stated(verdicts, 'kernel_beyond_control')} times as large and the loss differs by "
            f"{stated(verdicts, 'loss_beyond_control', '+.3f')}, so those neighbours {widens} the model's kernel. "
            f"{helps} its loss."
        )
    sentences.append(f"The first edit took out {1 - float(test['neighbours_left']):.0%} of the written neighbours.")
    return " ".join(sentences)


def about_predictions(test: xr.Dataset) -> str:
    def pair(quantity: str) -> str:
        one = test.sel(edit="none", quantity=quantity)
        return ", where the model with them has ".join(
            stated(one.sel(origin=each), "number", ".1f") for each in ("predicted", "measured")
        )

    return (
        f"From their direct effects alone, the programs predict a kernel width in bins of {pair('kernel_width')}, "
        f"and a pseudo-count of {pair('pseudo_count')}. The prediction leaves out every other head and all the MLPs."
    )


def about_carriers_of_narrowing(traced: xr.Dataset) -> str:
    few, repeated, fresh = (stated(traced.sel(shown=each), "width", ".1f") for each in ("few", "repeated", "fresh"))
    text = (
        f"On {traced['width'].prompts} prompts, {traced.few} samples give a fitted width of {few} bins. The same "
        f"samples shown {traced.repeats} times give {repeated}, and {traced.few * traced.repeats} fresh ones {fresh}."
    )
    if not traced["narrows"]:
        return f"{text} So repeats are not shown to narrow the kernel, and there is nothing to trace."
    mlps = counted(int(traced["mlp_carrier"].sum()), "MLP")
    subjects = {
        "patching": f"Patching {counted(int(traced['head_carrier'].sum()), 'head')} and {mlps} between the two",
        "sinks": f"Shifting the sink's score in {counted(int(traced['sink_carrier'].sum()), 'head')}",
    }
    for intervention in traced["intervention"].values:
        one = traced.sel(intervention=intervention)
        own, random = (
            [stated(one.isel(direction=at), name, ".0%") for at in (0, 1)] for name in ("carried", "random_carried")
        )
        text += (
            f" {subjects[intervention]} carries {own[0]} of the change in log width when narrowing and {own[1]} when "
            f"widening; random sets carry {random[0]} and {random[1]}."
        )
        text += "" if one["carries"] else " That is not clearly more in both directions."
    return text


def about_order(traced: xr.Dataset) -> str:
    text = (
        f"On {traced['distance'].prompts} prompts, two orders of the same {traced.length} samples give densities a "
        f"Hellinger distance of {stated(traced, 'distance')} apart."
    )
    if not traced["carries"]:
        return f"{text} No set of heads was found to carry more of that than random ones."
    return (
        f"{text} Heads {', '.join(head_names(traced['carrier']))}, chosen on other prompts, carry "
        f"{stated(traced, 'carried', '.0%')} of the way from one to the other, and random sets "
        f"{stated(traced, 'random_carried', '.0%')}."
    )
