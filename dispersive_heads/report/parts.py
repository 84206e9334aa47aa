"""What a report is made of. Every string is plain text, which the page escapes."""

from dataclasses import dataclass, field
from typing import TypeAlias

import pandas as pd
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.plot.token_view import AttentionView

Results = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Chart:
    name: str
    """Of its CSV file."""
    figure: go.Figure
    caption: str
    table: pd.DataFrame | None = None
    """What its CSV file holds; by default, the points that are drawn."""


@dataclass(frozen=True)
class Table:
    rows: pd.DataFrame
    columns: dict[str, str] = field(default_factory=dict)
    """What each column means, where its heading does not say."""


@dataclass(frozen=True)
class Evidence:
    """Sentences with figures and intervals, which the page lists one by one."""

    text: str


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Folded:
    """Detail that the reader opens if they want it."""

    label: str
    items: list["Item"]


@dataclass(frozen=True)
class Menu:
    """Shows one of its choices at a time. The choice "10.2" of the menu "head" is at the address #head-10.2."""

    name: str
    label: str
    choices: dict[str, list["Item"]]


Item: TypeAlias = str | Chart | Table | Evidence | Code | Folded | Menu | AttentionView


@dataclass(frozen=True)
class Section:
    """One question, with the data that it was put to, the terms that it uses, and its answer."""

    anchor: str
    title: str
    data: str
    terms: dict[str, str]
    items: list[Item]
    conclusion: str


@dataclass(frozen=True)
class Finding:
    headline: str
    detail: str
    anchor: str
    """Of the section that holds the evidence."""

    def __str__(self) -> str:
        return f"{self.headline} {self.detail}".strip()
