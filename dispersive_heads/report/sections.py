"""The order of the report's argument."""

from dispersive_heads import plot
from dispersive_heads.report import chapter_controls, chapter_formula, chapter_heads, chapter_wiring
from dispersive_heads.report.cards import leading_heads as leading_heads
from dispersive_heads.report.parts import Chart, Results, Section

CHAPTERS = {
    "The formula": chapter_formula,
    "The heads": chapter_heads,
    "The wiring": chapter_wiring,
    "The controls": chapter_controls,
}


def chapters(results: Results) -> dict[str, list[Section]]:
    """Those for which there are results."""
    made = {title: list(chapter.sections(results)) for title, chapter in CHAPTERS.items()}
    return {title: sections for title, sections in made.items() if sections}


def first_picture(results: Results) -> Chart | None:
    if "trajectory" in results:
        found = results.get("heads")
        caption = "The model's prediction for the first prompt, over ticks that mark the numbers that it has read."
        if found is not None and found["does_task"]:
            caption += (
                " Beside it, 100% is the whole model and 0% is the model with none left on. Bars are 95% intervals."
            )
        return Chart("overview", plot.overview(results["trajectory"], found), caption)
    if "sweep" in results:
        caption = "How much worse the model predicts with each part switched off in turn."
        return Chart("overview", plot.head_map(results["sweep"]), caption)
    return None
