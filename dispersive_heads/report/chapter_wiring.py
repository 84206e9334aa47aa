"""How the parts of the model pass the density on."""

from collections.abc import Iterator

import xarray as xr

from dispersive_heads import plot
from dispersive_heads.report import conclusions
from dispersive_heads.report.about_explanation import about_carriers_of_narrowing, about_order
from dispersive_heads.report.parts import Chart, Evidence, Item, Results, Section
from dispersive_heads.report.phrases import data_of
from dispersive_heads.report.terms import terms


def sections(results: Results) -> Iterator[Section]:
    if "narrowing" in results:
        yield _narrowing(results["narrowing"])
    if "order" in results:
        yield _order(results["order"])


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
