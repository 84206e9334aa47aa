"""The model from outside: what it predicts, and which kernel and formula describe that."""

from collections.abc import Iterator

import xarray as xr

from dispersive_heads import plot
from dispersive_heads.report import conclusions, tables
from dispersive_heads.report.about_densities import about_format, about_loss, about_width
from dispersive_heads.report.about_formula import about_formula
from dispersive_heads.report.about_heads import about_beating_uniform
from dispersive_heads.report.parts import Chart, Code, Evidence, Folded, Item, Results, Section, Table
from dispersive_heads.report.phrases import data_of, prompt_text
from dispersive_heads.report.terms import terms

_PARAMETERS = (
    "Terms can stand in for each other, so an interval that excludes zero does not show that a term is needed; only "
    "dropping it does, as above. An interval that reaches “inf” belongs to a parameter that these data leave free."
)
_ACCOUNTS = {
    "kernel": "the plain KDE",
    "counts_and_gaussian": "exact counts of the samples plus one Gaussian, with no kernel",
    "digit_counts": "counts of each digit, with no kernel",
    "kernel_with_temperature": "the KDE, made flatter or sharper as a whole",
    "kernel_with_floor": "the KDE, mixed with the uniform density",
    "kernel_with_recency": "the KDE, with recent samples weighted differently",
}


def sections(results: Results) -> Iterator[Section]:
    if "trajectory" in results:
        yield _prediction(results)
    if "schedule" in results:
        yield _kernel(results["schedule"], results.get("fit"))
    if "formula" in results:
        yield _formula(results["formula"])
    if "accounts" in results:
        yield _rivals(results["accounts"])
    if "inpca" in results:
        yield _path(results["inpca"], results.get("trajectory"))


def _prediction(results: Results) -> Section:
    run = results["trajectory"]
    caption = (
        "The first prompt. Move the slider, by mouse or with the arrow keys, to see the prediction after more or fewer "
        "samples. The ticks below the curve mark the samples read so far, darker where a number is repeated."
    )
    items: list[Item] = ["The first prompt begins like this:", Code(prompt_text(run))]
    items += [Chart("prediction", plot.density(run, results.get("fit")), caption)]
    evidence = [about_format(run)] if "format_mass" in run else []
    evidence += [about_beating_uniform(results["heads"])] if "heads" in results else []
    evidence += [about_loss(results["schedule"])] if "schedule" in results else []
    items += [Evidence(text)] if (text := " ".join(filter(None, evidence))) else []
    used = terms("prompt", "density", "bin", "KDE", "loss")
    conclusion = conclusions.on_quality(results.get("schedule"))
    return Section("prediction", "What does the model predict?", data_of(run), used, items, conclusion)


def _kernel(widths: xr.Dataset, fit: xr.Dataset | None) -> Section:
    caption = "The solid line is the fit to the model, and its band is the 95% interval across prompts. "
    caption += "The dotted line is the null. " * ("null_width" in widths)
    caption += "The dashed line has the slope at which a textbook KDE narrows."
    items: list[Item] = [
        "A KDE is fitted to each of the model's predictions. A fitted width that falls with n does not yet show a "
        "kernel that narrows, because a kernel that never changes, plus a pseudo-count, gives a falling fit too. That "
        "is the null.",
        Chart("kernel-against-n", plot.schedule(widths), caption),
        Evidence(about_width(widths)),
    ]
    if fit is not None:
        shapes = Chart("kernel", plot.kernel(fit), "The kernel that is fitted to the first prompt, at several n.")
        items.append(Folded("The fitted kernel itself", [shapes]))
    used = terms("KDE", "kernel", "width", "bandwidth", "pseudo-count", "null", "Hellinger distance")
    title = "Does its kernel narrow as the list grows?"
    return Section("kernel", title, data_of(widths), used, items, " ".join(conclusions.on_kernel(widths)))


def _formula(formula: xr.Dataset) -> Section:
    items: list[Item] = [
        "The KDE above is fitted anew to every prediction, so it describes the model but forecasts nothing. Here one "
        "formula, a kernel and a pseudo-count with some corrections, is shared by all prompts and lengths."
    ]
    if formula["tested"]:
        caption = (
            "First, the width that a KDE fits to the model and to the formula. Second, how much worse the formula gets "
            "when one term is dropped; a term earns its place if that is clearly above zero, allowing for the number "
            "of terms. Bands and bars are 95% intervals."
        )
        items.append(Chart("formula", plot.formula(formula), caption))
    numbers = tables.with_intervals_inline(tables.flat_table(formula, ["parameter"]))
    items += [
        Evidence(about_formula(formula)),
        Folded("The formula in full", [Code(formula.equation), Table(numbers, {"value": _PARAMETERS})]),
    ]
    data = data_of(formula)
    if "orders" in formula.attrs:
        data += f" Each prediction is averaged over {formula.orders} orders of its samples."
    used = terms("held-out", "kernel", "pseudo-count", "Hellinger distance")
    return Section("formula", "Does one formula describe it?", data, used, items, conclusions.on_formula(formula))


def _rivals(compared: xr.Dataset) -> Section:
    names = compared["account"].values.tolist()
    rows = tables.with_intervals_inline(tables.flat_table(compared, ["account"])).assign(
        account=[name.replace("_", " ") for name in names], meaning=[_ACCOUNTS.get(name, "") for name in names]
    )
    rows = rows[["account", "meaning", "carried_advantage"]].rename(columns={"carried_advantage": "advantage"})
    advantage = (
        "How much closer to the model the account is than the plain kernel, in Hellinger distance. Each n is scored "
        "with the parameters fitted at the n before, so that having more parameters is no help by itself."
    )
    caption = (
        "The residual is the distance left between each account and the model, scored as in the table, and lower is "
        "better. The lines are means; the table's intervals say which differences are clear."
    )
    items: list[Item] = [
        Chart("rivals", plot.accounts(compared, carried=compared.sizes["n"] > 1), caption),
        Table(rows, {"advantage": advantage}),
    ]
    title, used = "Would another account fit as well?", terms("KDE", "kernel", "Hellinger distance")
    return Section("rivals", title, data_of(compared), used, items, conclusions.on_accounts(compared))


def _path(embedding: xr.Dataset, run: xr.Dataset | None) -> Section:
    caption = (
        "Each small dot is one density, and a line joins them as n grows. The large outlined dot is where a path ends. "
        "Grey marks are guides: ignorance is the uniform density, the geodesic is the shortest path from there to the "
        "truth, and the thick curve holds the Gaussians that share the truth's mean."
    )
    caption += " The histogram starts with a pseudo-count in every bin, so it moves slowly." * (
        "histogram" in embedding["source"]
    )
    shown = float(embedding["explained"][:2].sum())
    conclusion = (
        f"This map of one prompt illustrates, and tests nothing. It holds {shown:.0%} of the variation among the paths."
    )
    data = "The densities that were embedded." if run is None else data_of(run, 1)
    items: list[Item] = [Chart("paths", plot.inpca(embedding), caption)]
    return Section("path", "Which path do its predictions take?", data, terms("InPCA", "density"), items, conclusion)
