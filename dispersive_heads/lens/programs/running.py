"""Run programs on a token tree, with no model, and let them stand in for their heads."""

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.density.samples import check_size
from dispersive_heads.lens.engine.taps import AtRows
from dispersive_heads.lens.probe import Probe
from dispersive_heads.lens.programs import looks, writes
from dispersive_heads.lens.programs.reading import Reading
from dispersive_heads.lens.prompt.tree import Tree
from dispersive_heads.lens.replacements import DonorSamples
from dispersive_heads.lens.sites import Site, Sites

Tables = dict[str, Float[Tensor, "program ..."]]


def look_tables(programs: xr.Dataset) -> Tables:
    names = looks.table_shapes(programs.sizes["query"])
    return {name: _tensor(programs[f"looks_{name}"]) for name in names}


def _tensor(variable: xr.DataArray) -> Tensor:
    return torch.tensor(variable.transpose("program", ...).values, dtype=torch.float32)


def _pattern(tables: Tables, tree: Tree, reading: Reading) -> Float[Tensor, "program query key"]:
    entries, rows = looks.entries(reading, tree.spelling.period), np.arange(tree.size)
    scores = torch.stack([looks.looked_up(table, entries[name]) for name, table in tables.items()]).sum(0)
    return scores.masked_fill_(torch.from_numpy(~tree.sees(rows, rows, None)), -torch.inf).softmax(-1)


def program_patterns(
    programs: xr.Dataset, tree: Tree, values: Int[np.ndarray, "sample"]
) -> dict[tuple, Float[np.ndarray, "query key"]]:
    """For one prompt: where each program looks, by its layer and head."""
    patterns = _pattern(look_tables(programs), tree, Reading.of(tree, values)).numpy()
    return {(site.layer, site.head): pattern for site, pattern in zip(sites_of(programs), patterns, strict=True)}


def attended_facts(
    tables: Tables, tree: Tree, values: Int[np.ndarray, "sample"]
) -> Float[Tensor, "program row feature"]:
    """For one prompt: the facts about the keys, averaged by each row's attention, and then those about the row."""
    reading = Reading.of(tree, values)
    pattern = _pattern(tables, tree, reading)
    of_query = writes.query_facts(reading, tree.spelling).columns.expand(len(pattern), -1, -1)
    return torch.cat([pattern @ writes.key_facts(reading, tree.spelling).columns, of_query], dim=-1)


def run_programs(
    programs: xr.Dataset, tree: Tree, values: Int[np.ndarray, "prompt sample"]
) -> Float[Tensor, "prompt program row component"]:
    """What each program writes at each row, in its own `basis`."""
    tables, vectors = look_tables(programs), _tensor(programs["writes"])
    check_size("the programs' scores", len(tables), programs.sizes["program"], tree.size, tree.size)
    return torch.stack([attended_facts(tables, tree, prompt) @ vectors for prompt in values])


def sites_of(programs: xr.Dataset) -> Sites:
    pairs = zip(programs["layer"].values.tolist(), programs["head"].values.tolist(), strict=True)
    return np.array([Site("head", layer, head) for layer, head in pairs])


class FromPrograms:
    donors: DonorSamples | None = None

    def __init__(self, probe: Probe, programs: xr.Dataset) -> None:
        self._probe, self._programs, self._sites = probe, programs, sites_of(programs)
        self._held: tuple[slice, Float[Tensor, "prompt program row d_head"]] | None = None

    def on(self, probe: Probe) -> "FromPrograms":
        return FromPrograms(probe, self._programs)

    def at(self, hook: str, prompts: slice) -> AtRows:
        members = [index for index, site in enumerate(self._sites) if site.hook == hook]
        if not members:
            raise LookupError(f"no program writes to {hook!r}, so there is nothing to put in its place")
        if self._held is None or self._held[0] != prompts:
            written = run_programs(self._programs, self._probe.tree, self._probe.values[prompts])
            self._held = prompts, written @ _tensor(self._programs["basis"])
        written = self._held[1][:, members].transpose(1, 2)
        # The gate is shut for the layer's other heads, so what stands in their place is never read.
        z = written.new_zeros(*written.shape[:2], self._probe.adapter.heads, written.shape[-1])
        z[:, :, [site.head for site in self._sites[members]]] = written
        return lambda rows: z[:, rows.cpu()]
