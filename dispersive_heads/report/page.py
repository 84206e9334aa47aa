"""One self-contained page, from whatever results there are."""

import base64
import re
from collections.abc import Callable
from typing import Any

import jinja2
from markupsafe import Markup, escape
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from dispersive_heads.io.folder import Job
from dispersive_heads.plot.reflow import reflowed
from dispersive_heads.report import answer, rerun, sections
from dispersive_heads.report.figure_table import figure_table
from dispersive_heads.report.limits import limits
from dispersive_heads.report.parts import Chart, Results
from dispersive_heads.report.tables import csv_bytes

RESULTS = (
    *("trajectory", "fit", "schedule", "inpca", "accounts"),
    *("sweep", "heads", "attention", "controls", "carry-over", "correlation", "slopes"),
    *("orders", "formula", "order", "narrowing", "programs", "restored", "dispersion"),
    *("wiring", "depth"),
)
FIGURE_WIDTHS = (300, 560, 860)
"""In pixels. A figure carries a layout for each, and the page takes the widest that fits."""

_INTERVAL = re.compile(r"\(95% interval (\S+) to (\S+?)\)|\[(\S+), (\S+?)\]")
_HEAD_NAME = r"\d+\.\d+"
_BEFORE_HEADS = r"(?<![\w-])[Hh]eads? |\(layer\.head\): |label for "
# After the singular there is one name, and a number that follows it is a measurement.
_HEAD_LIST = re.compile(rf"({_BEFORE_HEADS})((?<=[Hh]ead ){_HEAD_NAME}|{_HEAD_NAME}(?:(?:, | and ){_HEAD_NAME})*)")
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


def render(results: Results, job: Job | None, source: str) -> str:
    """The page for the folder or file `source`. `job` records the command that made the results, if any."""
    loader = jinja2.PackageLoader(__package__, ".")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {
        "kind": lambda item: type(item).__name__,
        "prose": _prose(has_cards="heads" in results),
        "points": _points,
        "drawing": _drawing,
        "csv_address": _csv_address,
    }
    return pages.get_template("page.html").render(
        question=answer.question(results),
        findings=answer.findings(results),
        picture=sections.first_picture(results),
        chapters=sections.chapters(results),
        limits=limits(results, job.settings if job else {}),
        rerun=rerun.how_to_rerun(results, job, source),
        settings=rerun.settings(results, job),
        quick=bool(job and job.settings.get("quick")),
        plotly=Markup(get_plotlyjs()),
    )


def _prose(has_cards: bool) -> Callable[[Any], Markup]:
    """A filter that escapes text, sets its intervals in brackets, and marks the names of heads as names."""
    link = r"<a class='head' href='#head-\g<0>'>\g<0></a>" if has_cards else r"<span class='head'>\g<0></span>"

    def interval(match: re.Match) -> str:
        return "<span class='interval'>[{}, {}]</span>".format(*filter(None, match.groups()))

    def prose(text: Any) -> Markup:
        marked = _INTERVAL.sub(interval, str(escape(text)))
        return Markup(_HEAD_LIST.sub(lambda match: match[1] + re.sub(_HEAD_NAME, link, match[2]), marked))

    return prose


def _points(text: str) -> list[str]:
    """Each sentence with an interval begins a point, and the sentences that comment on it stay with it."""
    points: list[str] = []
    for sentence in _SENTENCE_END.split(text):
        if points and "interval" not in sentence and not _INTERVAL.search(sentence):
            points[-1] += f" {sentence}"
        else:
            points.append(sentence)
    return points


def _drawing(chart: Chart) -> Markup:
    """What the page's script needs to draw a figure, as JSON in which no tag can open or close."""
    figure = chart.figure.to_dict()
    sliders = figure["layout"].pop("sliders", [{"steps": []}])
    layouts = [vars(reflowed(figure, width)) for width in FIGURE_WIDTHS]
    drawing = {"data": figure["data"], "layouts": layouts, "steps": sliders[0]["steps"]}
    return Markup(to_json_plotly(drawing).replace("<", "\\u003c"))


def _csv_address(chart: Chart) -> str:
    table = figure_table(chart.figure) if chart.table is None else chart.table
    return "data:text/csv;charset=utf-8;base64," + base64.b64encode(csv_bytes(table)).decode()
