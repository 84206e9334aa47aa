"""Which heads the task needs, and what they do."""

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from dispersive_heads import plot
from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.plot.evidence import strongest_channel
from dispersive_heads.report import about_heads, conclusions, tables
from dispersive_heads.report.about_explanation import about_restored
from dispersive_heads.report.cards import cards
from dispersive_heads.report.parts import Chart, Evidence, Folded, Item, Menu, Results, Section, Table
from dispersive_heads.report.phrases import data_of
from dispersive_heads.report.terms import terms
from dispersive_heads.stats.wording import stated

TABLE_ROWS = 10
TOKEN_VIEW_SAMPLES = 20
_FAITHFULNESS = {
    "gain to be shared, in nats": ("gain", ".2f"),
    "gain kept by it alone": ("kept", ".0%"),
    "gain lost without it": ("lost", ".0%"),
    "KL divergence removed by it alone": ("kl_removed", ".0%"),
    "its kernel's width, over the model's": ("width_ratio", ".2f"),
}
_WHY_RANKINGS_DIFFER = (
    "This ranking need not match the circuit's. Here a head is removed with all the others in place, so heads that "
    "cover for each other look small. The circuit is judged with all other heads ablated, where nothing can cover."
)


def sections(results: Results) -> Iterator[Section]:
    if "heads" in results:
        yield _circuit(results["heads"])
        yield _cards(results)
    if "attention" in results:
        yield _attention(results["attention"], results.get("heads"))
    if "programs" in results:
        yield _programs(results["programs"], results.get("restored"))
    if "sweep" in results:
        yield _sweep(results["sweep"], results.get("heads"))


def _circuit(found: xr.Dataset) -> Section:
    items: list[Item] = [Evidence(about_heads.about_search(found))]
    data = data_of(found, found.selection_prompts)
    if found["does_task"]:
        data += f" Those chose the circuit, and {found.judging_prompts} new ones of the same kind judge it."
        every_head = tables.heads_table(found, None)
        the_map = "One cell for each head; red helps the task and blue hurts it. Click a cell to open that head's card."
        curve = (
            "More and more of the leading heads are taken, and judged on some of the new prompts. “Alone” is with all "
            "other heads ablated. Bands and bars are 95% intervals, and the dotted line is 90%."
        )
        items = [
            Chart("heads", plot.head_map(found), the_map, every_head),
            *items,
            _members(found),
            Evidence(about_heads.about_extremes(found)),
            Chart("circuit-size", plot.circuit(found), curve),
        ]
        if "kl_removed" in found:
            items += [_faithfulness(found), Evidence(about_heads.about_faithfulness(found))]
    used = terms("head", "ablate", "loss", "gain", "circuit", "attribution", "dispersive", "MLP")
    used |= terms("KL divergence", "resample") if "kl_removed" in found else {}
    if "circuit_mlps" in found:
        items.insert(
            0, "In this search the MLPs were candidates too. They are ablated like heads, and share in the gain."
        )
    return Section("circuit", "Which heads does the task need?", data, used, items, conclusions.on_circuit(found))


def _members(found: xr.Dataset) -> Table:
    rows = tables.with_site_names(tables.heads_table(found, None).query("circuit"), "head")
    kind = rows["kind"].where(rows.get("settled", rows["circuit"]), rows["kind"] + ", borderline")
    rows = rows[["head"]].assign(kind=kind, attribution=rows["attribution"].map("{:z.3f}".format))
    return Table(rows, {"attribution": "In nats. These are all the circuit's heads, the most helpful first."})


def _tokens(found: xr.Dataset) -> str:
    roles = found["query_role"].values.tolist()
    if "first_digit" not in roles:
        return "This model reads each number as one token. At the separator that follows, it predicts the next number."
    return (
        "This model reads a number one digit at a time, so 49 is two tokens. At the separator it predicts the next "
        "number's first digit, and at that digit the one after. A head's kernel is therefore over digits, and need not "
        "be the model's kernel: with two digits, the neighbours of the first digit 4 are the thirties and the fifties."
    )


def _faithfulness(found: xr.Dataset) -> Table:
    ablations = {"mean ablation": "", "resample ablation": "resampled_"}
    rows = pd.DataFrame({"the circuit": [*_FAITHFULNESS]})
    for heading, prefix in ablations.items():
        if f"{prefix}kept" in found:
            heading += f", {found[prefix + 'kept'].prompts} prompts"
            rows[heading] = [stated(found, prefix + name, style) for name, style in _FAITHFULNESS.values()]
    meaning = "How much of the way from a model with no heads to the real model's densities the circuit alone goes."
    return Table(rows, {"KL divergence removed": meaning})


def _cards(results: Results) -> Section:
    found = results["heads"]
    items: list[Item] = [
        _tokens(found),
        Evidence(f"{about_heads.about_kinds(found)} {about_heads.about_narrowing(found)}"),
        Menu("head", "The card of head", cards(found, results.get("sweep"), results.get("controls"))),
    ]
    prompts = f"{found.sizes['kernel_prompt']} prompts" if "kernel_prompt" in found.sizes else "Prompts"
    data = f"{prompts}, with numbers drawn uniformly from all the bins, up to n = {int(found['n'].max())}."
    used = terms("token", "dispersive", "neighbours", "logit", "false-discovery rate")
    return Section("cards", "What does each head do?", data, used, items, conclusions.on_head_kernels(found))


def _attention(patterns: xr.Dataset, found: xr.Dataset | None) -> Section:
    caption = (
        "Point at a cell to read it. A head that looks at near numbers shows as a band along the diagonal. One that "
        "looks everywhere alike can still be dispersive, in what it writes."
    )
    views: dict[str, list[Item]] = {}
    for name, role in _lookers_first(patterns, found).items():
        views[name] = [Chart(f"attention-{name}", plot.attention(patterns, "value", head=name, role=role), caption)]
    tokens = int((patterns["sample"] < TOKEN_VIEW_SAMPLES).sum())
    by_token = plot.attention(patterns.isel(token=slice(tokens), key=slice(tokens)))
    items: list[Item] = [Menu("looks", "Head", views), Folded("The start of the prompt, token by token", [by_token])]
    conclusion = "One prompt illustrates, and tests nothing. The kinds on the cards come from many prompts."
    data = data_of(patterns, 1, with_lengths=False)
    return Section(
        "attention", "Where do the leading heads look?", data, terms("head", "dispersive"), items, conclusion
    )


def _lookers_first(patterns: xr.Dataset, found: xr.Dataset | None) -> dict[str, str | None]:
    """Each head with the token from which it looks most sharply. Those whose kernel is there come first."""
    heads = [(int(layer), int(head)) for layer, head in zip(patterns["layer"], patterns["head"], strict=True)]
    if found is None:
        return {f"{layer}.{head}": None for layer, head in heads}
    described = {f"{layer}.{head}": found.sel(layer=layer, head=head) for layer, head in heads}

    def has_no_band(name: str) -> bool:
        kind, evidence = (described[name][each].item() for each in ("kind", "evidence"))
        return kind != "dispersive" or not evidence.startswith("looks")

    return {
        name: strongest_channel(described[name], "looks")["role"].item() for name in sorted(described, key=has_no_band)
    }


def _programs(programs: xr.Dataset, restored: xr.Dataset | None) -> Section:
    caption = (
        "The first three panels are tables of the score that an earlier token gets, where a higher score draws more "
        "attention: by its first digit, by the number before it, and by its age. The last is what the program then "
        "adds to the logits. A peak with shoulders is a kernel."
    )
    names = programs["program"].values.tolist()
    figures: dict[str, list[Item]] = {
        name: [Chart(f"program-{name}", plot.program(programs, name), caption)] for name in names
    }
    items: list[Item] = [Menu("program", "The program for head", figures)]
    data = f"The programs were fitted on {data_of(programs, with_lengths=False)}"
    if restored is not None:
        data += f" They are judged on {restored['restored'].prompts} new prompts."
        headings = {"program": "head", "ablated_kl": "ablated", "program_kl": "replaced", "restored_singly": "restored"}
        singly = tables.with_intervals_inline(tables.flat_table(restored, ["program"])).rename(columns=headings)
        columns = {
            "ablated": "The KL divergence from the model with this one head mean-ablated.",
            "replaced": "The same, with its program in its place.",
            "restored": "The share of the first that the program removes; 1 is all of it.",
        }
        items += [Evidence(about_restored(restored)), Folded("One head at a time", [Table(singly, columns)])]
    used = terms("program", "KL divergence", "sink", "logit", "ablate")
    return Section("programs", "Can simple tables replace them?", data, used, items, conclusions.on_programs(restored))


def _sweep(effects: xr.Dataset, found: xr.Dataset | None) -> Section:
    site, loss, every_site = about_heads.site_name(effects), loss_measure(effects), tables.sweep_table(effects)
    marks = "Bars are 95% intervals."
    if site == "head":
        marks = (
            "Red is a rise and blue a fall. A dot marks an effect whose interval excludes zero and that is over 5% of "
            "the largest; among many heads, some dots are chance."
        )
        marks += " Only the boxed heads were ablated; the rest are a gradient's estimate." * ("estimate" in effects)
        marks += " Click a cell to open that head's card." * (found is not None)
    maps = [
        Chart(f"sweep-{measure}", plot.head_map(effects, measure=measure), marks, every_site)
        for measure in (loss, "width")
    ]
    top = tables.with_intervals_inline(tables.with_site_names(every_site[every_site["exact"]].head(TABLE_ROWS), site))
    top = top[[site, loss, "width", "confirmed"]].rename(columns={loss: "change in loss", "width": "change in width"})
    columns = {
        "change in loss": "In nats, without this one part. Rises whose intervals exclude zero come first.",
        "change in width": "Of the fitted kernel, in bins.",
        "confirmed": "Whether the rise in loss stands at a false-discovery rate of 5%.",
    }
    items: list[Item] = [_WHY_RANKINGS_DIFFER] if found is not None and found["does_task"] else []
    items += [maps[0], Evidence(about_heads.about_sweep(effects)), Table(top, columns)]
    items.append(Folded("The same map for the fitted width", [maps[1]]))
    used = terms(
        "prompt", "head", "ablate", "loss", "kernel", "width", "false-discovery rate", *["MLP"] * (site == "MLP")
    )
    title = f"Does any single {site} matter by itself?"
    return Section("sweep", title, data_of(effects), used, items, conclusions.on_sweep(effects))
