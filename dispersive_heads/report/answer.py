"""The question, and the few plain sentences that answer it. The commands print these, and the report opens on them."""

from collections.abc import Iterator

import xarray as xr

from dispersive_heads.heads.summary import head_names
from dispersive_heads.report import conclusions
from dispersive_heads.report.about_heads import leaders, site_name
from dispersive_heads.report.parts import Finding, Results
from dispersive_heads.report.phrases import heads_called, is_drawn, members_of, source_of
from dispersive_heads.stats.wording import counted, stated

_SETTING = (
    "Shown a list of random numbers such as 49, 52, 47, a language model may predict the next by spreading a bump of "
    "probability, a kernel, around each one that it has seen. That would be density estimation."
)


def question(results: Results) -> str:
    if "heads" in results:
        return f"{_SETTING} Does this model do it, which of its attention heads are needed, and do they set the kernel?"
    if "sweep" in results:
        return f"{_SETTING} Which single {site_name(results['sweep'])}s does this model need for its prediction?"
    return f"{_SETTING} What does this model predict, and does its kernel narrow as the list grows?"


def findings(results: Results) -> list[Finding]:
    """That a model cannot do the task comes first, and then nothing else is claimed."""
    found = results.get("heads")
    if found is not None and not found["does_task"]:
        headline = (
            f"This model does not estimate a density in context, as far as {found.selection_prompts} prompts show."
        )
        detail = "To count, it must predict better than a uniform guess, with clear help from attention. "
        return [Finding(headline, detail + "So there are no heads to find.", "circuit")]
    answers = [*_on_heads(results), *_on_kernel(results)]
    return answers or [
        Finding("These results are too few for an overall finding.", "The report lists what is missing.", "limits")
    ]


def _on_heads(results: Results) -> Iterator[Finding]:
    if (found := results.get("heads")) is None:
        if (effects := results.get("sweep")) is not None:
            yield Finding(conclusions.on_sweep(effects), _leader(effects), "sweep")
        return
    if "settled" not in found:
        yield Finding(conclusions.EARLIER_SEARCH, "Run the search again before you quote it.", "circuit")
        return

    run, widths = results.get("trajectory"), results.get("schedule")
    own = run is not None and not is_drawn(run)
    detail = "It beats a uniform guess, with the help of attention."
    if run is not None and own:
        detail += f" The heads were tested on drawn numbers, and not on {source_of(run)}."
    if widths is not None and "worse_than_silverman" in widths and widths["worse_than_silverman"].any():
        detail += f"{' On those:' * own} {conclusions.on_quality(widths)}"
    yield Finding("This model does estimate a density.", detail, "circuit" if run is None else "prediction")

    yield _on_circuit(found)
    yield _on_dispersive(found, results)


def _on_circuit(found: xr.Dataset) -> Finding:
    parts, gain = ("heads and MLPs", "their help") if "circuit_mlps" in found else ("heads", "attention's help")
    headline = f"A circuit of {members_of(found)} keeps {stated(found, 'kept', '.0%')} of {gain}."
    detail = (
        f"That is with all other {parts} switched off, on {found.judging_prompts} new prompts; random ones keep "
        f"{stated(found, 'random_kept', '.0%')} on {found['random_kept'].prompts}. "
    )
    detail += "A share can pass 100% because other heads can hurt. " * bool(found["kept"] > 1)
    detail += f"The circuit alone gives a kernel {stated(found, 'width_ratio', '.1f')} times as wide as the model's."
    return Finding(headline, detail, "circuit")


def _on_dispersive(found: xr.Dataset, results: Results) -> Finding:
    names = head_names(found["circuit"] & (found["kind"] == "dispersive"))
    meaning = "a number or digit that it has seen and also the neighbouring ones, as a kernel does"
    if not names:
        return Finding("None of those heads is dispersive.", f"A dispersive head favours {meaning}.", "cards")
    verb = "are" if len(names) > 1 else "is"
    headline = f"{len(names)} of those heads {verb} dispersive."
    detail = f"Named as layer.head, {'they are' if len(names) > 1 else 'it is'} {heads_called(names)}"
    unsettled = head_names(found["circuit"] & (found["kind"] == "dispersive") & ~found["settled"])
    detail += f" (borderline: {heads_called(unsettled)}). " if unsettled else ". "
    detail += f"Such a head favours {meaning}."
    detail += f" {conclusions.on_setting_the_width(results.get('dispersion'), results.get('controls'))}"
    return Finding(headline, detail, "cards")


def _on_kernel(results: Results) -> Iterator[Finding]:
    if (widths := results.get("schedule")) is not None:
        yield Finding(*conclusions.on_kernel(widths), "kernel")
        if "heads" not in results and "worse_than_silverman" in widths:
            yield Finding(conclusions.on_quality(widths), "", "prediction" if "trajectory" in results else "kernel")
    if (traced := results.get("narrowing")) is not None and traced["narrows"]:
        yield Finding(*conclusions.on_narrowing(traced), "narrowing")


def _leader(effects: xr.Dataset) -> str:
    if not effects["confirmed"].any():
        return ""
    return f"On {counted(effects.sizes['prompt'], 'prompt')}, the largest rise in nats is for {leaders(effects, 1)}."
