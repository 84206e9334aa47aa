"""Tests that could show the account to be wrong."""

from collections.abc import Iterator

import xarray as xr

from dispersive_heads import plot
from dispersive_heads.report import about_controls, conclusions, tables
from dispersive_heads.report.about_explanation import about_dispersion, about_predictions
from dispersive_heads.report.parts import Chart, Evidence, Folded, Item, Results, Section, Table
from dispersive_heads.report.phrases import data_of
from dispersive_heads.report.terms import terms


def sections(results: Results) -> Iterator[Section]:
    if "dispersion" in results:
        yield _edits(results["dispersion"])
    if "controls" in results and results["controls"]["group_size"].any():
        yield _dose(results["controls"])
        yield _impulse(results["controls"])
    if "correlation" in results or "slopes" in results:
        yield _links(results.get("correlation"), results.get("slopes"))
    if "carry-over" in results:
        yield _carry_over(results["carry-over"])


def _edits(test: xr.Dataset) -> Section:
    caption = (
        "Each row is one edit to the programs, in what they write or where they look; a control is a scrambled edit of "
        "the same size. The panels give the change in loss, and the factor on the kernel width and the pseudo-count of "
        "the core formula, fitted to the edited model. “Predicted” is from the programs alone. Bars are 95% intervals."
    )
    items: list[Item] = [
        "If the heads' liking for neighbours is the model's kernel, then taking the neighbours out of their programs "
        "should narrow that kernel, by more than an unrelated edit of the same size does.",
        Chart("edits", plot.edits(test), caption),
        Evidence(about_dispersion(test)),
        Folded("What the programs alone predict", [Evidence(about_predictions(test))]),
    ]
    title, used = (
        "Is the heads' dispersion the model's kernel?",
        terms("program", "neighbours", "core formula", "width", "pseudo-count"),
    )
    return Section("edits", title, data_of(test), used, items, conclusions.on_dispersion(test))


def _dose(controls: xr.Dataset) -> Section:
    caption = (
        "Each line scales one group of heads. The panels give the change in the fitted width, the part of it that a "
        "temperature cannot explain, and the change in loss. The black line is the control that counts: other heads, "
        "ablated until they do as much damage as the dispersive ones. Bands are 95% intervals."
    )
    items: list[Item] = [
        "Any damage flattens a prediction and so widens the fit. Turning the dispersive heads down shows that they set "
        "the width only if it does more than a temperature would, and more than equal damage elsewhere.",
        Chart("doses", plot.dose(controls), caption),
        Evidence(about_controls.about_dose(controls)),
    ]
    title, used = "Do the whole heads set the width?", terms("dose", "temperature", "dispersive", "width", "loss")
    return Section("dose", title, data_of(controls), used, items, conclusions.on_dose(controls))


def _impulse(controls: xr.Dataset) -> Section:
    caption = (
        "How much one sample raises the probability of the numbers around it, with no shape of kernel assumed. Any "
        "peaks ten bins apart are numbers that share its last digit. Bands are 95% intervals."
    )
    items: list[Item] = [Chart("response", plot.impulse(controls), caption)]
    items.append(Evidence(about_controls.about_impulse(controls)))
    items.append(
        "These samples cover the whole range, so this width does not compare with one fitted on a narrow density."
    )
    prompts = controls["impulse"].attrs.get("prompts")
    data = f"{f'{prompts} prompts' if prompts else 'Prompts'}, with numbers drawn uniformly from all the bins."
    title, used = "How does the model respond to one sample?", terms("kernel", "dose", "KDE")
    return Section("impulse", title, data, used, items, conclusions.on_impulse(controls))


def _links(correlation: xr.Dataset | None, slopes: xr.Dataset | None) -> Section:
    items: list[Item] = [
        "A head's activity, such as how widely it looks, can rise and fall with the fitted kernel merely because both "
        "depend on the samples. So a correlation is set against placebos, and only a dose can show a cause."
    ]
    caption = (
        "A correlation is the head's strongest, over its measures of activity. A slope is the change in the logarithm "
        "of the fitted kernel per unit of dose. Red is positive, blue negative, and a mark is a head that passes."
    )
    given = {name: each for name, each in (("correlation", correlation), ("slope", slopes)) if each is not None}
    if correlation is not None and slopes is not None and "leading_correlation" in correlation:
        items.append(Chart("correlation-and-slope", plot.correlation_and_cause(correlation, slopes), caption))
    else:
        for name, each in given.items():
            leading = "leading_correlation" if "leading_correlation" in each else None
            items.append(Chart(name, plot.head_map(each, leading), caption))
    items += [] if correlation is None else [Evidence(about_controls.about_correlation(correlation))]
    items += [] if slopes is None else [Evidence(about_controls.about_slopes(slopes))]
    data = " ".join(f"For the {name}s, {data_of(each, with_lengths=False)}" for name, each in given.items())
    title, used = "Which heads follow the kernel, and which move it?", terms("placebo", "dose", "width")
    return Section("links", title, data, used, items, conclusions.on_links(correlation, slopes))


def _carry_over(carried: xr.Dataset) -> Section:
    rows = tables.flat_table(carried, ["task"])
    done = rows.get("does_task", True)
    rows = tables.with_intervals_inline(rows, dict.fromkeys(("kept", "lost", "random_kept"), ".0%"))
    shares = rows.filter(["kept", "lost", "random_kept"])
    rows = rows.filter(["task", "prompts", "gain"]).join(
        shares.where(shares.notna().all(axis=1) & done, "no clear gain")
    )
    columns = {
        "gain": "In nats, on that task.",
        "kept": "The share of it that the same circuit keeps alone.",
        "lost": "The share that is lost without the circuit.",
        "random kept": "The share that random heads from the same layers keep.",
    }
    data = "New prompts for each row: other densities, longer lists, or another separator between the numbers."
    title, used = "Does the circuit carry over to other tasks?", terms("circuit", "gain")
    return Section("carry-over", title, data, used, [Table(rows, columns)], conclusions.on_carry_over(carried))
