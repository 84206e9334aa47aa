"""How the parts of the model pass the density on."""

from collections.abc import Iterator

import xarray as xr

from dispersive_heads import plot
from dispersive_heads.heads.summary import head_names
from dispersive_heads.report import about_wiring, conclusions, tables
from dispersive_heads.report.about_explanation import about_carriers_of_narrowing, about_order
from dispersive_heads.report.parts import Chart, Evidence, Folded, Item, Results, Section, Table
from dispersive_heads.report.phrases import data_of, heads_called
from dispersive_heads.report.terms import terms


def sections(results: Results) -> Iterator[Section]:
    if "wiring" in results:
        yield _edges(results["wiring"])
    if "depth" in results:
        yield _depth(results["depth"])
    if "narrowing" in results:
        yield _narrowing(results["narrowing"])
    if "order" in results:
        yield _order(results["order"])


def _own_terms(definitions: dict[str, str]) -> dict[str, str]:
    """With a capital, as the report's other definitions have."""
    return {term: meaning[0].upper() + meaning[1:] for term, meaning in definitions.items()}


def _edges(wiring: xr.Dataset) -> Section:
    items: list[Item] = [Evidence(about_wiring.about_wiring(wiring))]
    data = data_of(wiring, wiring.attrs.get("scoring_prompts"))
    if wiring["does_task"] and wiring["exact"].any():
        data += f" Those score the edges, and {wiring.judging_prompts} new ones of the same kind judge them."
        edges = about_wiring.edge_table(wiring)
        caption = (
            "The model runs from its input, the embedding, at the bottom, to its output, the logits, at the top. The "
            "letter at an edge's turn names the input of the head that it feeds."
        )
        rows = tables.with_intervals_inline(edges).assign(score=edges["score"].map("{:z.3f}".format))
        columns = {
            "effect": "The rise in the circuit's loss, in nats, when this one edge is cut.",
            "confirmed": "Whether that rise stands at a false-discovery rate of 5%.",
            "broken": "Whether the model stops predicting numbers without the edge.",
        }
        table = Folded("The leading edges, one by one", [Table(rows, columns)])
        items = [Chart("wiring", plot.wiring(wiring), caption, edges), *items, table]
    used = _own_terms(about_wiring.WIRING_TERMS) | terms("circuit", "gain", "MLP", "logit", "false-discovery rate")
    return Section("edges", "What feeds the circuit's heads?", data, used, items, about_wiring.conclude_wiring(wiring))


def _depth(depth: xr.Dataset) -> Section:
    caption = (
        "First, one prompt's density after each layer, darker where a number is likelier. Second, its loss, which "
        "beats the loss against another prompt's truth once the density follows its own prompt. Third, its fitted "
        "width. Bands are 95% intervals."
    )
    items: list[Item] = [Chart("depth", plot.depth(depth), caption), Evidence(about_wiring.about_depth(depth))]
    title, used = "In which layer does the density form?", _own_terms(about_wiring.DEPTH_TERMS) | terms("loss", "width")
    return Section("depth", title, data_of(depth), used, items, about_wiring.conclude_depth(depth))


def _narrowing(traced: xr.Dataset) -> Section:
    items: list[Item] = [
        "A few samples, and the same samples shown several times, have one histogram, so they differ only in n and in "
        "ties. We try to turn one prediction into the other, by patching and by changing only the attention to the "
        "sink. A patch shows where the change passes; the edit of the sink tests a cause."
    ]
    if traced["narrows"]:
        caption = (
            "First, the fitted width for each kind of prompt. Second, how much of the way each edit moves it, in both "
            "directions, beside the same edit in random places. Bars are 95% intervals."
        )
        items.append(Chart("narrowing", plot.narrowing(traced), caption))
    items.append(Evidence(about_carriers_of_narrowing(traced)))
    if "sink_carrier" in traced and (names := head_names(traced["sink_carrier"])):
        items.append(f"The sink is edited in {heads_called(names)}. They were chosen for this, apart from any circuit.")
    data = f"{data_of(traced, traced['width'].prompts, with_lengths=False)} The parts were chosen on other prompts."
    used = terms("sink", "patching", "MLP", "width")
    conclusion = " ".join(conclusions.on_narrowing(traced))
    return Section("narrowing", "What sharpens the prediction?", data, used, items, conclusion)


def _order(traced: xr.Dataset) -> Section:
    items: list[Item] = [
        "A density estimate should not depend on the order of its samples. We shuffle a prompt, and patch heads from "
        "one order into the other.",
        Evidence(about_order(traced)),
    ]
    data, used = data_of(traced, traced["distance"].prompts), terms("patching", "Hellinger distance")
    return Section("order", "Does the order of the samples matter?", data, used, items, conclusions.on_order(traced))
