"""Figures in a notebook that still draw once it is exported, with no network."""

from typing import Any

import plotly.io
from plotly.io.base_renderers import MimetypeRenderer
from plotly.offline import get_plotlyjs

from dispersive_heads.plot.style import NO_UPLOAD


class _EmbeddedRenderer(MimetypeRenderer):
    """Plotly's own `notebook` renderer fetches MathJax for every figure."""

    def to_mimebundle(self, figure: dict[str, Any]) -> dict[str, str]:
        height = figure["layout"].get("height", 500)
        return {
            "text/html": plotly.io.to_html(
                figure, NO_UPLOAD, full_html=False, include_plotlyjs=False, default_height=height, validate=False
            )
        }


def embed_in_notebook() -> None:
    """Call once in a notebook, to put plotly's script (5 MB) into it and an HTML copy of each figure."""
    from IPython.display import HTML, display

    display(HTML(f"<script>{get_plotlyjs()}</script>"))
    plotly.io.renderers["embedded"] = _EmbeddedRenderer()
    plotly.io.renderers.default = "plotly_mimetype+embedded"
