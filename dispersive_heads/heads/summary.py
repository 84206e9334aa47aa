"""The result of a search in words, which the result carries as its `summary`. Reads variables, and decides nothing."""

import json

import numpy as np
import xarray as xr

from dispersive_heads.stats.wording import stated


def head_names(chosen: xr.DataArray) -> list[str]:
    return [f"{layer}.{head}" for layer, head in np.argwhere(chosen.transpose("layer", "head").values)]


def members_of(found: xr.Dataset) -> str:
    """A search's circuit, as in "17 of the 270 heads"."""
    members = f"{int(found['circuit'].sum())} of the {int(found['attribution'].count())} heads"
    if "circuit_mlps" in found:
        members += f" and {int(found['circuit_mlps'].sum())} of the {found['circuit_mlps'].size} MLPs"
    return members


def about_no_task(found: xr.Dataset) -> str:
    """A model that does better than a uniform guess may only have been given too few prompts.

    A search that version 0.1 saved does not hold the uniform guess's loss, so it gets the weaker sentence.
    """
    if "uniform_loss" not in found or found["loss"] < found["uniform_loss"]:
        return f"This model is not shown to estimate a density in context, on {found.selection_prompts} prompts"
    return f"This model does not estimate a density in context, as far as {found.selection_prompts} prompts show"


def summary(found: xr.Dataset) -> str:
    if not found["does_task"]:
        return (
            f"{about_no_task(found)}: its loss is {float(found['loss']):.2f} nats, against "
            f"{float(found['uniform_loss']):.2f} for a uniform guess, and attention lowers it by "
            f"{stated(found, 'gain')}. So no circuit is sought."
        )
    return " ".join([_about_gain(found), _about_likeness(found), _about_members(found), *_about_limits(found)])


def _about_gain(found: xr.Dataset) -> str:
    source = "the heads and MLPs lower" if "circuit_mlps" in found else "attention lowers"
    return (
        f"On {found.judging_prompts} new prompts, {source} the loss by {stated(found, 'gain')} nats. A circuit of "
        f"{members_of(found)} keeps {stated(found, 'kept', '.0%')} of that gain on its own, and removing it costs "
        f"{stated(found, 'lost', '.0%')}. On {found['random_kept'].prompts} of those prompts, random sets from the "
        f"same layers keep {stated(found, 'random_kept', '.0%')} and cost {stated(found, 'random_lost', '.0%')}."
    )


def _about_likeness(found: xr.Dataset) -> str:
    return (
        f"The circuit alone removes {stated(found, 'kl_removed', '.0%')} of the KL divergence from the model's own "
        f"densities, and gives a fitted kernel {stated(found, 'width_ratio')} times as wide as the model's."
    )


def _about_members(found: xr.Dataset) -> str:
    dispersive = found["kind"] == "dispersive"
    members = found["circuit"] & dispersive
    if not members.any():
        return f"None of its heads is dispersive; {int(dispersive.sum())} outside it are."
    sentences = []
    for reach, favoured in (("numbers", "numbers near a seen one"), ("digits", "near digits, place by place")):
        if names := head_names(members & (found["reach"] == reach)):
            sentences.append(f"Dispersive heads in it that favour {favoured} (layer.head): {', '.join(names)}.")
    if names := head_names(members & ~found["settled"]):
        sentences.append(f"The intervals do not settle that label for {', '.join(names)}.")
    return " ".join(sentences)


def _about_limits(found: xr.Dataset) -> list[str]:
    sentences = []
    if "writes_undefined" in found.attrs:
        sentences.append(
            f"The kinds rest on where heads look, since what they write is undefined: {found.writes_undefined}."
        )
    if layers := json.loads(found.attrs.get("layers_without_attention", "[]")):
        sentences.append(f"These layers have no softmax attention, and stay on: {', '.join(map(str, layers))}.")
    return sentences
