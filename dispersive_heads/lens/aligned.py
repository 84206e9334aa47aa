"""Patch between two prompts of any lengths, at the rows that predict the next number.

Those rows hold the same tokens in both, and learn of the samples only through attention. So patching every head there
turns the one prompt's density into the other's, up to what the rows' own positions do.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dispersive_heads.errors import InputError
from dispersive_heads.lens.direct import RowStore
from dispersive_heads.lens.engine.taps import AtRows
from dispersive_heads.lens.gate import Gate, headless_hooks
from dispersive_heads.lens.probe import Probe
from dispersive_heads.lens.replacements import DonorSamples
from dispersive_heads.lens.sites import Sites


class AtReaders:
    """What some sites output at the predicting rows of a probe with one length, and the density that follows."""

    def __init__(self, probe: Probe, sites: Sites) -> None:
        if not probe.tree.spelling.separator:
            raise InputError("in this format the last number itself predicts the next, so two prompts do not align")
        self.probe, self.sites, (readers,) = probe, sites, probe.tree.readers
        self.pdf = np.empty((len(probe.values), 1, probe.task.bins))
        self.outputs: dict[str, Float[Tensor, "prompt node ..."]] = {}
        absent = headless_hooks(probe)
        hooks = dict.fromkeys(site.hook for site in sites.flat if site.hook not in absent)

        def work(prompts: slice) -> None:
            store = RowStore(readers, probe.tree.size)
            readout = probe.path.run(probe.start(prompts), [store.tap(hook, hook) for hook in hooks])
            self.pdf[prompts] = readout.as_arrays()[0]
            for hook, values in store.values.items():
                if hook not in self.outputs:
                    self.outputs[hook] = values.new_empty(len(self.pdf), *values.shape[1:])
                self.outputs[hook][prompts] = values

        probe.for_batches(work)

    def gate_in(self, probe: Probe) -> Gate:
        """A gate that puts these outputs into another probe, prompt for prompt."""
        (readers,) = probe.tree.readers
        node = torch.full((probe.tree.size,), -1).index_put_((torch.tensor(readers),), torch.arange(len(readers)))
        replacement = _FromReaders(self.outputs, node)
        return Gate(self.sites, replacement, probe.adapter.heads, acts_at=node >= 0, absent=headless_hooks(probe))


class _FromReaders:
    donors: DonorSamples | None = None

    def __init__(self, outputs: dict[str, Tensor], node_of_row: Tensor) -> None:
        self._outputs, self._node = outputs, node_of_row

    def on(self, probe: Probe) -> "_FromReaders":
        return self

    def at(self, hook: str, prompts: slice) -> AtRows:
        outputs = self._outputs[hook][prompts]
        return lambda rows: outputs[:, self._node.to(rows.device)[rows]]
