"""Tally, for every head, where it looks and what it writes about the number that it looks at."""

from collections.abc import Callable
from functools import partial

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.heads.describe.layers import LayerView, watch_layers
from dispersive_heads.heads.describe.tally import EXPOSURES, SUMS, Tally
from dispersive_heads.lens import DirectPaths, Probe

BySamples = Float[Tensor, "batch head query_sample key_sample"]
Addition = Callable[[], object]
"""A sum that is worked out but not yet added. A layer's are added together, so a batch that fails adds nothing."""


class Observations:
    """`looks` and `writes` are tallies by the role of the query. `probe` holds plain prompts.

    Their layers are those that have heads. Without `paths`, nothing is added to `writes`.
    A query that has seen n samples is in the first band whose length reaches n, or in none (-1) if n is very small.
    """

    def __init__(self, probe: Probe, lengths: Int[np.ndarray, "band"], paths: DirectPaths | None) -> None:
        tree, self._lengths, self._paths, self._device = probe.tree, lengths, paths, probe.adapter.device
        self._tree, self._layers = tree, probe.adapter.attention_layers
        spelling, shape = tree.spelling, (len(self._layers), probe.adapter.heads)
        self._queries, self._known = spelling.query_tokens, spelling.digits_known
        self._digits, seen = self._known[-1], np.arange(tree.samples)
        self.band = np.where(seen > lengths[0] // 2, np.searchsorted(lengths, seen), -1)

        # Whatever a layer needs is put on the device once.
        on_device, zeros = partial(torch.tensor, device=self._device), partial(torch.zeros, device=self._device)
        self._values, self._sinks = on_device(probe.values), on_device(tree.sinks)
        self._earlier = on_device(seen[None] < seen[:, None])
        self._band_of_pair = torch.where(self._earlier, on_device(self.band)[:, None], -1)
        self._rows = {token: on_device(tree.token_rows(token)) for token in range(-1, spelling.period)}
        self._choice = on_device(tree.trie.choice)

        def tally(first_place: int, known: int) -> Tally:
            return Tally(shape, len(lengths), known, range(first_place, known), known == self._digits, self._device)

        self.looks = {
            role: tally(0, self._known[min(token + 1, spelling.depth)]) for role, token in self._queries.items()
        }
        # Each token of a number that brings new digits is predicted at the token before it.
        self._predicted = {
            spelling.sample_roles[token - 1]: token
            for token in range(spelling.depth)
            if self._known[token + 1] > self._known[token]
        }
        self.writes = {role: tally(*self._known[token : token + 2]) for role, token in self._predicted.items()}

        self._mean_attention = zeros(*shape, len(self._queries), len(seen), len(seen))
        self.on_sink: Float[Tensor, "layer head role sample"] = zeros(*shape, len(self._queries), len(seen))
        self._on_written = {role: zeros(*shape, len(seen)) for role in self.writes}
        self._prompts_counted = [0] * len(self._layers)

    @property
    def on_numbers(self) -> Float[Tensor, "layer head role sample"]:
        """The mean attention from each sample's tokens to the samples before it."""
        return self._mean_attention.sum(-1)

    def attention_tallied(self, source: str, role: str) -> Float[Tensor, "layer head sample"]:
        """The mean attention behind a tally. When a separator writes, the number just before it counts as seen."""
        return self._on_written[role] if source == "writes" else self.on_numbers[:, :, list(self._queries).index(role)]

    def add(self, prompts: slice, view: LayerView) -> None:
        layer = self._layers.index(view.layer)
        # A batch that ran out of memory is tried again in halves, which the lower layers have counted already.
        if (counted := self._prompts_counted[layer] - prompts.start) >= prompts.stop - prompts.start:
            return
        prompts, view = slice(prompts.start + counted, prompts.stop), view.part(slice(counted, None), self._device)
        additions = [each for role in self._queries for each in self._looks(role, layer, view, prompts)]
        if self._paths is not None:
            written = self._paths.of_values(view.layer, view.values).to(self._device)
            additions += [
                each for role in self._predicted for each in self._writes(role, layer, view, written, prompts)
            ]
        for addition in additions:
            addition()
        self._prompts_counted[layer] = prompts.stop

    def add_exposures(self) -> None:
        """What each pair would get from its positions alone. Dividing by it removes recency, and what is on offer."""
        for layer, by_role in enumerate(self._mean_attention):
            for index, role in enumerate(self._queries):
                expected = by_role[None, :, index].expand(len(self._values), -1, -1, -1)
                self._tally_looks(role, layer, EXPOSURES, expected, slice(None))

    def _looks(self, role: str, layer: int, view: LayerView, prompts: slice) -> list[Addition]:
        from_role = view.pattern[:, :, self._rows[self._queries[role]]]
        attention = self._tree.by_sample(from_role).sum(-1) * self._earlier
        on_sink = from_role[..., self._sinks].sum((0, 3))
        at, count = (layer, slice(None), list(self._queries).index(role)), len(self._values)

        def add_means() -> None:
            self._mean_attention[at] += attention.sum(0) / count
            self.on_sink[at] += on_sink / count

        return [add_means, partial(self._tally_looks, role, layer, SUMS, attention, prompts)]

    def _tally_looks(self, role: str, layer: int, which: int, attention: BySamples, prompts: slice) -> None:
        numbers = self._leading_digits(prompts, self.looks[role].known)
        self.looks[role].add(
            layer,
            which,
            attention.transpose(0, 1),
            reference=numbers[:, :, None],
            other=numbers[:, None],
            prompt=self._prompt_index(prompts),
            band=self._band_of_pair,
        )

    def _writes(
        self, role: str, layer: int, view: LayerView, written: Float[Tensor, "batch key head choice"], prompts: slice
    ) -> list[Addition]:
        """`written` is what attending fully to each key would give each logit, before the view's factor.

        Below, i is the query's sample, j the key's, and t the key's token.

        p is the prefix, the digits of the query's number that are already written, and c a choice of the next token.
        """
        assert view.factor is not None
        tree, token = self._tree, self._predicted[role]
        before, after = self._known[token : token + 2]
        rows = self._rows[token - 1]
        choice = self._choice[:: 10 ** (self._digits - after), token].reshape(10**before, -1)

        attention = tree.by_sample(view.pattern[:, :, rows]) * self._earlier[..., None]
        written = tree.by_sample(einops.rearrange(written, "b key h c -> b h c key"))
        written = einops.rearrange(written, "b h c j t -> b h j t c")[..., choice]
        has_prefix = (self._leading_digits(prompts, before)[..., None] == self._range(10**before)).float()
        factor = has_prefix[..., None] * view.factor[:, rows][..., choice]

        mean_attention = attention.sum((0, 3, 4)) / len(self._values)
        additions: list[Addition] = [partial(self._on_written[role][layer].add_, mean_attention)]
        for band, length in enumerate(self._lengths):
            first, *_, last = np.flatnonzero(self.band == band).tolist()
            queries, keys = slice(first, last + 1), slice(0, length)
            attended = attention[:, :, queries, keys]
            weight = torch.einsum("bhijt,bipc->bhjtpc", attended, factor[:, queries])
            logits = (weight * written[:, :, keys]).sum(3)
            exposure = torch.einsum("bhij,bip->bhjp", attended.sum(-1), has_prefix[:, queries])
            centred, exposure = logits - logits.mean(-1, keepdim=True), exposure[..., None].expand_as(logits)
            for which, amounts in ((SUMS, centred), (EXPOSURES, exposure)):
                addition = partial(
                    self.writes[role].add,
                    layer,
                    which,
                    einops.rearrange(amounts, "b h j p c -> h b j (p c)"),
                    reference=self._leading_digits(prompts, after)[:, keys, None],
                    other=self._range(10**after),
                    prompt=self._prompt_index(prompts),
                    band=self._band_of_pair[first, 0],
                )
                additions.append(addition)
        return additions

    def _leading_digits(self, prompts: slice, count: int) -> Int[Tensor, "batch sample"]:
        return self._values[prompts] // 10 ** (self._digits - count)

    def _prompt_index(self, prompts: slice) -> Int[Tensor, "batch 1 1"]:
        return self._range(len(self._values))[prompts, None, None]

    def _range(self, count: int) -> Int[Tensor, "count"]:
        return torch.arange(count, device=self._device)


def observe(
    probe: Probe, lengths: Int[np.ndarray, "band"], paths: DirectPaths | None, done: Callable[[int], object]
) -> Observations:
    seen = Observations(probe, lengths, paths)

    def work(prompts: slice) -> None:
        watch_layers(probe, paths, prompts, partial(seen.add, prompts))
        done(prompts.stop - prompts.start)

    probe.for_batches(work, patterns=True)
    seen.add_exposures()
    return seen
