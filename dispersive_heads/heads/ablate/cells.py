"""Run many settings of the gate on the same prompts. A setting is a cell; each restarts at its first open layer."""

import numpy as np
import torch
from jaxtyping import Float

from dispersive_heads.lens import Gate, Probe, Readout, Start, layers_of

Cells = Float[np.ndarray, "cell #prompt *grid"]
Outputs = tuple[Float[np.ndarray, "cell prompt n bin"], Float[np.ndarray, "cell prompt n"]]


class CellRunner:
    """Keeps the clean residual stream of a few prompts, and moves it up the layers as the cells need."""

    def __init__(self, probe: Probe, gate: Gate, prompts: slice, clean: Float[np.ndarray, "prompt n bin"]) -> None:
        self._probe, self._gate, self._prompts = probe, gate, prompts
        self._start = probe.start(prompts)
        self._clean = torch.from_numpy(clean[prompts]).log()

    def run(self, cells: Cells) -> Outputs:
        """The pdf and format mass of each cell."""
        probe, count = self._probe, self._prompts.stop - self._prompts.start
        pdf = np.empty((len(cells), count, len(probe.tree.lengths), probe.task.bins))
        format_mass = np.empty(pdf.shape[:-1])
        is_open = cells.reshape(*cells.shape[:2], -1).any(1)
        first_layer = np.where(is_open, layers_of(self._gate.sites).ravel(), probe.adapter.layers - 1).min(1)
        at_once = 1 if probe.has_user_hooks else max(1, probe.batch_size() // count)
        for layer in np.unique(first_layer).tolist():
            self._advance(layer)
            members = np.flatnonzero(first_layer == layer)

            def work(part: slice, members: np.ndarray = members) -> None:
                pdf[members[part]], format_mass[members[part]] = self._batch(
                    self._start, cells[members[part]]
                ).as_arrays()

            probe.budget.halving(len(members), at_once, work)
        return pdf, format_mass

    def _advance(self, layer: int) -> None:
        if layer < self._start.layer:
            self._start = self._probe.start(self._prompts)
        taps = self._gate.passing(self._prompts, range(self._start.layer, layer))
        self._start = self._probe.path.advance(self._start, layer, taps)

    def _batch(self, start: Start, cells: Cells) -> Readout:
        if self._probe.adapter.dtype.itemsize >= 4 or self._probe.has_user_hooks:
            return self._forward(start, cells)
        # In half precision the output moves with the shape of the batch. A clean cell rides along, and what it moved
        # by is taken off the others, so that a site that does nothing shows no effect.
        both = self._forward(start, np.concatenate([np.zeros_like(cells[:1]), cells]))
        corrected = both.log_pdf[1:] - both.log_pdf[0] + self._clean.to(both.log_pdf)
        return Readout(corrected.log_softmax(-1), both.format_mass[1:])

    def _forward(self, start: Start, cells: Cells) -> Readout:
        taps = self._gate.taps(self._prompts, torch.from_numpy(cells), range(start.layer, self._probe.adapter.layers))
        readout = self._probe.path.run(start.repeated(len(cells)), taps)
        return Readout(*(each.unflatten(0, (len(cells), -1)) for each in (readout.log_pdf, readout.format_mass)))


def run_cells(probe: Probe, gate: Gate, cells: Cells, clean: Float[np.ndarray, "prompt n bin"]) -> Outputs:
    """Every cell on every prompt."""
    shape = len(cells), len(probe.values), len(probe.tree.lengths)
    pdf, format_mass = np.empty((*shape, probe.task.bins)), np.empty(shape)

    def work(prompts: slice) -> None:
        own = cells if cells.shape[1] == 1 else cells[:, prompts]
        pdf[:, prompts], format_mass[:, prompts] = CellRunner(probe, gate, prompts, clean).run(own)

    probe.for_batches(work)
    return pdf, format_mass
