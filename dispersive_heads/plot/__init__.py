"""A result in, a plotly figure or a circuitsvis view out."""

from dispersive_heads.plot.attention_view import attention
from dispersive_heads.plot.controls import activity, correlation_and_cause, dose, impulse
from dispersive_heads.plot.densities import accounts, calibration, kernel, schedule, scores
from dispersive_heads.plot.evidence import circuit, head_card
from dispersive_heads.plot.explanation import edits, narrowing, program
from dispersive_heads.plot.formulas import formula
from dispersive_heads.plot.geometry import inpca
from dispersive_heads.plot.maps import head_map
from dispersive_heads.plot.notebook import embed_in_notebook
from dispersive_heads.plot.prediction import density
from dispersive_heads.plot.printing import export
from dispersive_heads.plot.summary import overview
from dispersive_heads.plot.wiring import depth, paths, wiring

__all__ = [
    "accounts",
    "activity",
    "attention",
    "calibration",
    "circuit",
    "correlation_and_cause",
    "density",
    "depth",
    "dose",
    "edits",
    "embed_in_notebook",
    "export",
    "formula",
    "head_card",
    "head_map",
    "impulse",
    "inpca",
    "kernel",
    "narrowing",
    "overview",
    "paths",
    "program",
    "schedule",
    "scores",
    "wiring",
]
