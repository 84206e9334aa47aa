"""Running a TransformerLens model on the token tree. The only package that touches a model.

The names below are all that the rest of the library may import from it.
"""

from dispersive_heads.lens import hook_names
from dispersive_heads.lens.ablation import Ablation, Heads, head_mask, head_pairs
from dispersive_heads.lens.aligned import AtReaders
from dispersive_heads.lens.direct import DirectPaths, RowStore, decompose
from dispersive_heads.lens.edges.gate import EdgeGate
from dispersive_heads.lens.edges.graph import Edge, Graph
from dispersive_heads.lens.engine.paths import Start
from dispersive_heads.lens.engine.taps import Tap
from dispersive_heads.lens.extract import read_over_orders, read_trajectory
from dispersive_heads.lens.gate import Gate, require_attention
from dispersive_heads.lens.interventions import (
    Intervention,
    as_programs,
    gate_for,
    program_gate,
    settings_of,
    with_donors,
)
from dispersive_heads.lens.models.adapter import PerHead
from dispersive_heads.lens.orders import reordered
from dispersive_heads.lens.probe import Probe, open_probe
from dispersive_heads.lens.programs import looks, writes
from dispersive_heads.lens.programs.reading import Reading, token_names
from dispersive_heads.lens.programs.running import attended_facts, run_programs, sites_of
from dispersive_heads.lens.prompt.readout import Readout, log_density, precise
from dispersive_heads.lens.prompt.tree import Tree
from dispersive_heads.lens.rounding import rounding_noise, same_model_tolerance
from dispersive_heads.lens.same_model import require_same_model
from dispersive_heads.lens.shares import NoShares
from dispersive_heads.lens.sink import SinkEdit, SinkGate
from dispersive_heads.lens.sites import Site, Sites, head_sites, layer_sites, layers_of
from dispersive_heads.lens.weights import OutputNorms, averages_values, token_matrices

__all__ = [
    "Ablation",
    "AtReaders",
    "DirectPaths",
    "Edge",
    "EdgeGate",
    "Gate",
    "Graph",
    "Heads",
    "Intervention",
    "NoShares",
    "OutputNorms",
    "PerHead",
    "Probe",
    "Reading",
    "Readout",
    "RowStore",
    "SinkEdit",
    "SinkGate",
    "Site",
    "Sites",
    "Start",
    "Tap",
    "Tree",
    "as_programs",
    "attended_facts",
    "averages_values",
    "decompose",
    "gate_for",
    "head_mask",
    "head_pairs",
    "head_sites",
    "hook_names",
    "layer_sites",
    "layers_of",
    "log_density",
    "looks",
    "open_probe",
    "precise",
    "program_gate",
    "read_over_orders",
    "read_trajectory",
    "reordered",
    "require_attention",
    "require_same_model",
    "rounding_noise",
    "run_programs",
    "same_model_tolerance",
    "settings_of",
    "sites_of",
    "token_matrices",
    "token_names",
    "with_donors",
    "writes",
]
