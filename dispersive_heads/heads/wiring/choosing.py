"""Sets of a circuit's edges: those to keep, those to confirm, and random ones to hold them against."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array, csgraph

from dispersive_heads.heads.ablate.attribution import leading
from dispersive_heads.lens import Edge, Graph, Site, Sites
from dispersive_heads.stats.streams import stream

EdgeSet = Bool[np.ndarray, "edge"]
Scores = Float[np.ndarray, "edge"]

# Each size that is tried is this much larger than the one before.
SIZE_STEP = 2**0.5


@dataclass(frozen=True)
class Wiring:
    """Every edge among some nodes, in order of layer. The first node is the embedding, and the last the logits."""

    nodes: list[Site]
    edges: Sites
    sender: Int[np.ndarray, "edge"]
    receiver: Int[np.ndarray, "edge"]
    """Both index the nodes."""

    @classmethod
    def among(cls, graph: Graph, nodes: list[Site]) -> "Wiring":
        found = [
            (Edge((sender,), (receiver,), name), start, end)
            for end, receiver in enumerate(nodes)
            for name in graph.inputs(receiver)
            for start, sender in enumerate(nodes)
            if graph.feeds(sender, receiver)
        ]
        return cls(nodes, *map(np.array, zip(*found, strict=True)))

    def connected(self, chosen: EdgeSet) -> EdgeSet:
        """Those of the chosen edges that lie on a path of them from the embedding to the logits."""
        size = len(self.nodes)
        links = coo_array((np.ones(chosen.sum()), (self.sender[chosen], self.receiver[chosen])), shape=(size, size))
        fed = csgraph.breadth_first_order(links, 0, return_predecessors=False)
        read = csgraph.breadth_first_order(links.T, size - 1, return_predecessors=False)
        return chosen & np.isin(self.sender, fed) & np.isin(self.receiver, read)

    def fewest(self, scores: Scores, is_enough: Callable[[EdgeSet], bool]) -> EdgeSet:
        """The fewest edges of largest score, of either sign, that are enough. All edges are taken to be."""
        steps = np.arange(np.log(len(scores)) / np.log(SIZE_STEP) + 1)
        sizes = np.unique(np.ceil(len(scores) / SIZE_STEP**steps)).astype(int)
        candidates = [self.connected(leading(abs(scores), size)) for size in sizes]
        candidates = [each for each in candidates if each.any()]
        return candidates[bisect_left(candidates, True, hi=len(candidates) - 1, key=is_enough)]

    def leaders(self, scores: Scores, count: int) -> EdgeSet:
        """Half are the edges of highest score. Then come the best edge into each head, and the best out of it.

        By score alone, the edges among the MLPs would leave most heads out of the picture.
        """
        first = leading(scores, (count + 1) // 2)
        of_heads = np.zeros(len(scores), dtype=bool)
        for index in (index for index, node in enumerate(self.nodes) if node.kind == "head"):
            for end in (self.sender, self.receiver):
                of_heads |= leading(np.where(end == index, scores, np.nan), 1)
        order = np.lexsort((-scores, ~of_heads, ~first))
        return np.isin(np.arange(len(scores)), order[:count])

    def rewired(self, chosen: EdgeSet, count: int, seed: int) -> Bool[np.ndarray, "count edge"]:
        """Random sets that give each input of each receiver as many senders, drawn from all that come before it."""
        ports = np.array([f"{edge.receivers[0].name} {edge.input}" for edge in self.edges])
        rng, random = stream(seed, "rewired"), np.tile(chosen, (count, 1))
        for port in np.unique(ports):
            random[:, ports == port] = rng.permuted(random[:, ports == port], axis=1)
        return random
