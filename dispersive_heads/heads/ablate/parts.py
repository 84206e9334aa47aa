"""A sweep's runs, cut into parts that can be saved one by one and shared among ranks."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import xarray as xr
from jaxtyping import Bool

from dispersive_heads.heads.ablate.cells import CellRunner
from dispersive_heads.io.folder import Folder
from dispersive_heads.io.ranks import Ranks
from dispersive_heads.lens import Gate, Probe, layers_of
from dispersive_heads.progress import progress_bar

# The limits are fixed, so that any machine can resume the work.
PROMPTS_PER_PART = 8
ROWS_PER_PART = 2048
CELLS_PER_PART = 128


@dataclass(frozen=True)
class _Part:
    """One layer's sites on a few prompts."""

    prompts: slice
    layer: int
    cells: slice
    cost: int
    """In runs of one block."""
    earlier: int
    """How many of the layer's sites are in parts before this one."""

    @property
    def name(self) -> str:
        name = f"prompts-{self.prompts.start}-{self.prompts.stop - 1}-layer-{self.layer}"
        return f"{name}-from-{self.earlier}" if self.earlier else name


def ablate_each(
    probe: Probe,
    gate: Gate,
    clean: xr.Dataset,
    chosen: Bool[np.ndarray, "site"],
    store: Folder | None,
    ranks: Ranks,
    progress: bool,
) -> xr.Dataset:
    """`pdf[cell, prompt, n, bin]` and `format_mass`, with a cell for each chosen site. Sites are in order of layer."""
    site_of_cell = np.flatnonzero(chosen)
    pdf = np.empty((len(site_of_cell), *clean["pdf"].shape))
    dims = ("cell", "prompt", "n", "bin")
    cells = clean.assign(pdf=(dims, pdf), format_mass=(dims[:-1], np.empty(pdf.shape[:-1])))
    outputs = cells[["pdf", "format_mass"]]

    parts = _parts(probe, layers_of(gate.sites[chosen]))
    # Every rank has the same list before any adds to the folder.
    done = ranks.agree(lambda: {part.name for part in parts if store is not None and store.has(part.name)})
    mine = [part for part in parts if part.name not in done][ranks.index :: ranks.count]

    with progress_bar("one at a time", sum(part.cost for part in mine), "block", progress and ranks.index == 0) as bar:
        for prompts, same_prompts in groupby(mine, key=lambda part: part.prompts):
            runner = CellRunner(probe, gate, prompts, clean["pdf"].values)
            for part in same_prompts:
                one_site_each = np.arange(len(chosen)) == site_of_cell[part.cells, None, None]
                region = outputs.isel(cell=part.cells, prompt=prompts)
                region["pdf"].values[:], region["format_mass"].values[:] = runner.run(one_site_each.astype(float))
                if store is not None:
                    store.put(part.name, region)
                bar.update(part.cost)
    ranks.wait()

    computed = {part.name for part in mine}
    for part in (part for part in parts if part.name not in computed):
        assert store is not None
        saved = store.get(part.name)
        for name in outputs:
            outputs[name].values[part.cells, part.prompts] = saved[name].values
    return cells


def _parts(probe: Probe, layer_of_cell: np.ndarray) -> list[_Part]:
    count = len(probe.values)
    group = count if probe.has_user_hooks else max(1, min(PROMPTS_PER_PART, ROWS_PER_PART // probe.tree.size))
    parts = []
    for first in range(0, count, group):
        prompts = slice(first, min(first + group, count))
        for layer in np.unique(layer_of_cell).tolist():
            start, stop = np.searchsorted(layer_of_cell, [layer, layer + 1]).tolist()
            for cell in range(start, stop, CELLS_PER_PART):
                cells = slice(cell, min(cell + CELLS_PER_PART, stop))
                cost = (cells.stop - cells.start) * (probe.adapter.layers - layer)
                parts.append(_Part(prompts, layer, cells, cost, cell - start))
    return parts
