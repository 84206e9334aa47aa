"""The question, and the few plain sentences that answer it. The commands print these, and the report opens on them."""

from collections.abc import Iterator

import xarray as xr

from dispersive_heads.heads.summary import about_no_task, head_names, members_of
from dispersive_heads.report import conclusions
from dispersive_heads.report.about_heads import leaders, site_name
from dispersive_heads.report.parts import Finding, Results
from dispersive_heads.report.phrases import by_attribution, heads_called, is_drawn, source_of
from dispersive_heads.stats.wording import counted, stated

NAMED_HEADS = 3
KERNEL_FREE_ACCOUNTS = ["counts_and_gaussian", "digit_counts"]
_TASK = "The model reads a list of random numbers, such as 49, 52, 47, and predicts the next."
_KERNEL = "a kernel, a bump of probability around each number that it has seen"


def question(results: Results) -> str:
    if "heads" in results:
        return (
            f"{_TASK} Does it estimate the density that they came from? Does it use {_KERNEL}? And which of its "
            "attention heads do the work?"
        )
    if "sweep" in results:
        return f"{_TASK} Which single {site_name(results['sweep'])}s does it need for that?"
    return f"{_TASK} If we describe that by {_KERNEL}, does the kernel narrow as the list grows?"


def findings(results: Results) -> list[Finding]:
    """That a model cannot do the task comes first, and then nothing else is claimed."""
    found = results.get("heads")
    if found is not None and not found["does_task"]:
        detail = "To count, it must predict better than a uniform guess, with clear help from attention. "
        return [Finding(f"{about_no_task(found)}.", detail + "So no heads are sought.", "circuit")]
    answers = [*_on_task(results), *_on_kernel(results), *_on_heads(results)]
    nothing = Finding(
        "These results are too few for an overall finding.", "The report lists what is missing.", "limits"
    )
    return answers or [nothing]


def _on_task(results: Results) -> Iterator[Finding]:
    run, widths, found = results.get("trajectory"), results.get("schedule"), results.get("heads")
    is_compared = widths is not None and "worse_than_silverman" in widths
    anchor = "prediction" if run is not None else "circuit" if found is not None else "kernel"
    if found is None or "settled" not in found:
        yield from [Finding(conclusions.on_quality(widths), "", anchor)] if is_compared else []
        return
    detail = "By attending to the list, it beats a uniform guess."
    if run is not None and not is_drawn(run):
        detail += f" That and the heads were tested on drawn numbers, and not on {source_of(run)}."
    elif widths is not None and is_compared and widths["worse_than_silverman"].any():
        detail += f" {conclusions.on_quality(widths)}"
    yield Finding("This model does estimate a density.", detail, anchor)


def _on_kernel(results: Results) -> Iterator[Finding]:
    compared, order = results.get("accounts"), results.get("order")
    if compared is not None and set(KERNEL_FREE_ACCOUNTS) <= set(compared["account"].values):
        beats_both = compared["loses_to_kernel"].sel(account=KERNEL_FREE_ACCOUNTS).all()
        verdict = "describes its predictions" if beats_both else "is not shown to describe its predictions"
        rough = "The fit is rough: the order of the list matters too." * (order is not None and bool(order["carries"]))
        yield Finding(f"A kernel {verdict} better than two rivals without one.", rough, "rivals")
    if (widths := results.get("schedule")) is not None:
        yield Finding(*conclusions.on_kernel(widths), "kernel")
    if (traced := results.get("narrowing")) is not None and traced["narrows"]:
        yield Finding(*conclusions.on_narrowing(traced), "narrowing")


def _on_heads(results: Results) -> Iterator[Finding]:
    found, effects = results.get("heads"), results.get("sweep")
    if found is not None and "settled" in found:
        yield _on_circuit(found)
        yield _on_dispersive(found, results)
    elif found is not None:
        yield Finding(conclusions.EARLIER_SEARCH, "Run the search again before you quote it.", "circuit")
    elif effects is not None:
        yield Finding(conclusions.on_sweep(effects), _leader(effects), "sweep")


def _on_circuit(found: xr.Dataset) -> Finding:
    parts, gain = ("heads and MLPs", "their help") if "circuit_mlps" in found else ("heads", "attention's help")
    headline = f"A circuit of {members_of(found)} keeps {stated(found, 'kept', '.0%')} of {gain}."
    detail = (
        f"That is on {found.judging_prompts} new prompts, with the other {parts} off; random ones keep "
        f"{stated(found, 'random_kept', '.0%')}. "
    )
    detail += "A share can pass 100% because other heads can hurt. " * bool(found["kept"] > 1)
    if names := by_attribution(found, found["circuit"])[:NAMED_HEADS]:
        detail += f"It is led by {heads_called(names)} (layer.head). "
    detail += f"Alone, its fitted kernel is {stated(found, 'width_ratio', '.1f')} times as wide as the model's."
    return Finding(headline, detail, "circuit")


def _on_dispersive(found: xr.Dataset, results: Results) -> Finding:
    members = found["circuit"] & (found["kind"] == "dispersive")
    unit = "digit" if members.any() and not (members & (found["reach"] == "numbers")).any() else "number"
    meaning = f"a {unit} that it has seen, and also the {unit}s next to it"
    if not (names := by_attribution(found, members)):
        return Finding("None of those heads is dispersive.", f"A dispersive head favours {meaning}.", "cards")
    unsettled = head_names(members & ~found["settled"])
    borderline = f" (borderline: {heads_called(unsettled)})" * bool(unsettled)
    detail = f"{'Each' if len(names) > 1 else 'It'} favours {meaning}: {heads_called(names)}{borderline}. "
    detail += conclusions.on_setting_the_width(results.get("dispersion"), results.get("controls"))
    return Finding(f"{len(names)} of those heads {'are' if len(names) > 1 else 'is'} dispersive.", detail, "cards")


def _leader(effects: xr.Dataset) -> str:
    if not effects["confirmed"].any():
        return ""
    return f"On {counted(effects.sizes['prompt'], 'prompt')}, the largest rise in nats is for {leaders(effects, 1)}."
