"""A card for every head: what is known of it, and a figure of its kernel if it is one of the leaders."""

import re

import pandas as pd
import xarray as xr

from dispersive_heads import plot
from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.plot.evidence import ORDINALS
from dispersive_heads.report import tables
from dispersive_heads.report.parts import Chart, Evidence, Item
from dispersive_heads.stats.intervals import ENDS

DRAWN_CARDS = 24
_FACTS = {
    "dispersion": "It favours the neighbours {value} times as much as the digit that was seen.",
    "attribution": "Its attribution is {value} nats.",
    "alone": "Ablating it alone changes the loss by {value} nats, on {swept} prompts.",
    "direct_effect": "On {controlled} other prompts, that change is split in two: {value} nats come from what the head "
    "itself adds to the logits.",
    "indirect_effect": "The other {value} come through later layers.",
    "location_share": "If all the samples are moved up or down, patching in this head from the moved prompt gives "
    "{value} of the change in the prediction, where 1 is all of it.",
    "spread_share": "If they are spread further apart, it gives {value}.",
}
_CHANNEL = re.compile(r"(looks|writes) at (.+), place (\d)")
_DOES = {
    "looks": "looks at earlier numbers with the same {} digit",
    "writes": "raises the logits of {} digits already seen",
}
_CAPTION = (
    "Offset 0 is a digit that was seen, and 1 is the next digit up. The curves show how much more than usual the head "
    "looks at such a digit, and how much it raises its logit. A peak with shoulders is dispersive, a lone peak is "
    "exact matching, and a flat line is neither."
)


def leading_heads(found: xr.Dataset, count: int) -> list[tuple[int, int]]:
    """Those in the circuit that have a kind, then the rest of the circuit, then other dispersive heads."""
    table = tables.heads_table(found, None)
    table = table[table["circuit"] | (table["kind"] == "dispersive")]
    table = table.assign(first=table["circuit"] & (table["kind"] != "other"))
    ordered = table.sort_values("first", ascending=False, kind="stable")
    return [(int(layer), int(head)) for layer, head in ordered[tables.HEAD].values[:count]]


def cards(found: xr.Dataset, effects: xr.Dataset | None, controls: xr.Dataset | None) -> dict[str, list[Item]]:
    """By the head's name: the leaders first, and then the rest in order."""
    effects = effects if effects is not None and "head" in effects.dims else None
    facts = tables.heads_table(found, controls).set_index(tables.HEAD).sort_index()
    if effects is not None:
        swept = tables.sweep_table(effects).query("exact").set_index(tables.HEAD)
        facts = facts.assign(**{f"alone{end}": swept[loss_measure(effects) + end] for end in ENDS})
    facts = tables.with_intervals_inline(facts)
    facts = facts[facts["kind"] != "none"]  # in a layer with no attention

    prompts = {
        "swept": effects.sizes["prompt"] if effects is not None else None,
        "controlled": controls["direct_effect"].attrs.get("prompts", "some")
        if "direct_effect" in facts and controls is not None
        else None,
    }
    leaders, made = leading_heads(found, DRAWN_CARDS), {}
    for layer, head in dict.fromkeys([*leaders, *facts.index]):
        name = f"{layer}.{head}"
        items: list[Item] = [Evidence(_in_words(name, facts.loc[layer, head], prompts))]
        if (layer, head) in leaders:
            items.insert(0, Chart(f"head-{name}", plot.head_card(found, name, effects=effects), _CAPTION))
        else:
            items.append("Only the leading heads have a figure here; plot.head_card draws any other from heads.nc.")
        made[name] = items
    return made


def _in_words(name: str, facts: pd.Series, prompts: dict) -> str:
    kinds = {"dispersive": "is dispersive", "induction": "matches exactly", "other": "is of neither kind"}
    settled = "" if facts.get("settled", True) else ", though that is borderline"
    sentences = [
        f"Head {name} {kinds[facts['kind']]}{settled}. It is {'' if facts['circuit'] else 'not '}in the circuit."
    ]
    if facts["kind"] != "other" and (channel := _CHANNEL.fullmatch(facts["evidence"])):
        source, role, place = channel.groups()
        also = ", and less so for the digits next to those" if facts["kind"] == "dispersive" else ""
        sentences.append(f"At the {role.replace('_', ' ')}, it {_DOES[source].format(ORDINALS[int(place)])}{also}.")
    for column, sentence in _FACTS.items():
        if isinstance(value := facts.get(column), float):
            value = "" if pd.isna(value) else f"{value:z.3f}"
        sentences += [sentence.format(value=value, **prompts)] if value else []
    return " ".join(sentences)
