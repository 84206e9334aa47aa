"""What the results do not show."""

from collections.abc import Iterator

import xarray as xr

from dispersive_heads.report.conclusions import sets_the_width
from dispersive_heads.report.parts import Results
from dispersive_heads.report.phrases import is_drawn, listed, source_of

_STAGES = {
    "schedule": "the fitted kernel",
    "formula": "a formula for the predictions",
    "heads": "the search for a circuit",
    "programs": "programs for the heads",
    "wiring": "the edges between the circuit's heads",
    "narrowing": "what sharpens the prediction",
    "controls": "the controls",
}


def limits(results: Results, job: dict) -> list[str]:
    sentences = [
        "That any of this holds for another model. One model was run with one seed, and every interval covers only the "
        "chance in the draw of prompts.",
        "That an effect is absent wherever this page says “not shown”. It means that these prompts did not tell the "
        "effect from chance or from its control; more prompts might.",
    ]
    if job.get("quick"):
        sentences.append(
            "Anything precise. This was a quick run, on few prompts; run without --quick before you publish."
        )
    if "heads" in results and results["heads"]["does_task"]:
        sentences += _of_circuit(results["heads"], results)
    if missing := [words for name, words in _STAGES.items() if name not in results]:
        sentences.append(f"Anything about what these results do not include: {listed(missing)}.")
    return sentences


def _of_circuit(found: xr.Dataset, results: Results) -> Iterator[str]:
    yield "That the circuit is the smallest or the only one, or that it gives the same densities as the whole model."
    if "circuit_mlps" not in found:
        yield "That the circuit works without the MLPs, the layers between the heads. They all stay on."
    if "writes_undefined" in found.attrs:
        yield "What the heads write, which is undefined in this model. Their kinds rest only on where they look."
    if "trajectory" in results and not is_drawn(results["trajectory"]):
        yield f"That the circuit serves {source_of(results['trajectory'])}. It was found and judged on drawn numbers."
    shown_to_set = sets_the_width(results.get("dispersion"), results.get("controls"))
    if (found["kind"] == "dispersive").any() and not shown_to_set:
        yield "That the dispersive heads set the width of the model's kernel. “Dispersive” only describes a head."
    if "programs" in results:
        yield "What the rest of the model computes. Only the circuit's dispersive heads were replaced by programs."
    if "narrowing" in results and results["narrowing"]["narrows"]:
        yield "That fresh samples sharpen the prediction in the way that repeated ones do. Repeats also add ties."
