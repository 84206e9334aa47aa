"""Sentences about a fitted formula. They stay true of a model that does not follow it."""

import xarray as xr

from dispersive_heads.errors import require_result
from dispersive_heads.stats.wording import counted, stated


def about_formula(formula: xr.Dataset) -> str:
    """What a result of `fit_formula` shows: how near it comes, which terms earn their place, and what narrows."""
    require_result(formula, "the result of fit_formula", "value", "meaning", "tested")
    size = counted(formula.sizes["parameter"], "parameter")
    if not formula["tested"]:
        return f"A formula of {size} was fitted to one prompt. It is untested, as no prompt could be held out."
    first, last = int(formula["n"].min()), int(formula["n"].max())
    scope = f"On {formula.attrs['prompts']} held-out prompts at n = {first}{'' if first == last else f' to {last}'}"
    if not formula["follows_account"]:
        return (
            f"The model is not shown to follow the account of a kernel with a pseudo-count. {scope}, a formula of "
            f"{size} removes only {stated(formula, 'explained', '.0%')} of the distance to its densities that is left "
            "by one that ignores the samples."
        )
    earning = [
        str(term) for term in formula["term"].sortby(-formula["earned"]).values if formula["earns"].sel(term=term)
    ]
    terms = (
        f"The terms that clearly earn their place, largest first, are: {', '.join(earning).replace('_', ' ')}."
        if earning
        else "No single term clearly earns its place."
    )
    text = (
        f"{scope}, one formula of {size} is a Hellinger distance of {stated(formula, 'distance', '.3f')} from the "
        f"model. That is {stated(formula, 'distance_ratio')} times the distance of a KDE that is fitted "
        f"anew to every prompt and length. {terms}"
    )
    return " ".join([text, *_pseudo_count(formula), *_narrowing(formula)])


def _earned(formula: xr.Dataset, term: str) -> str:
    return stated(formula.sel(term=term), "earned", ".4f")


def _pseudo_count(formula: xr.Dataset) -> list[str]:
    if "pseudo_count" not in formula["term"]:
        return []
    if not formula["earns"].sel(term="pseudo_count"):
        return [f"Dropping the pseudo-count adds {_earned(formula, 'pseudo_count')}, so it is not shown to be needed."]
    count = stated(formula.sel(parameter="pseudo_count"), "value", ".1f")
    return [f"The formula's pseudo-count is {count} samples, and dropping it adds {_earned(formula, 'pseudo_count')}."]


def _narrowing(formula: xr.Dataset) -> list[str]:
    if "narrowing" not in formula["term"]:
        return []
    earned, power = _earned(formula, "narrowing"), stated(formula.sel(parameter="width_power_of_n"), "value")
    if not formula["narrows"]:
        return [
            f"The width is fitted as n to the power {power}, but holding it fixed and refitting the rest adds "
            f"{earned}; among {counted(formula.sizes['term'], 'term')} tested, that does not establish that it narrows."
        ]
    return [f"The formula's kernel narrows, as n to the power {power}: holding its width fixed in n adds {earned}."]
