"""The edges of a circuit.

1. Mean-ablate every head outside the circuit. Score all edges among what is left, by integrated gradients.
2. Keep the fewest edges of largest score that do nearly as well as all of them.
3. On new prompts, judge those against random ones, and patch the leaders exactly, one at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from dispersive_heads.errors import require_result, whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate.attribution import gate_gradients
from dispersive_heads.heads.ablate.each import effects_of_each
from dispersive_heads.heads.ablate.leaders import with_verdicts
from dispersive_heads.heads.ablate.selection import LEAST_GAIN
from dispersive_heads.heads.ablate.trial import Trial, counting_runs
from dispersive_heads.heads.wiring.choosing import EdgeSet, Scores, Wiring
from dispersive_heads.lens import (
    Ablation,
    EdgeGate,
    Gate,
    Graph,
    Probe,
    Site,
    open_probe,
    read_trajectory,
    require_same_model,
    with_donors,
)
from dispersive_heads.provenance import recorded
from dispersive_heads.stats.intervals import mean_interval, ratio_interval, with_interval
from dispersive_heads.task import Task, chosen_format

LEAST_PROMPTS = 4
# Selection flatters a set, so it is held to 95% in order to keep about 90% on new prompts.
SELECTION_SHARE = 0.95
# One edge, from the embedding to the first MLP, may carry the whole gain, and a sweep's floor would hide the rest.
LEAST_SHARE_OF_LARGEST = 0.001
# Of each prompt, for the progress bar.
USUAL_CHOOSING_RUNS, JUDGING_RUNS = 6, 3
PER_EDGE = ("effect", "effect_low", "effect_high", "clear", "broken", "exact", "rank", "confirmed")


def trace_circuit(
    model: Any,
    found: xr.Dataset,
    *,
    prompts: int = 16,
    leaders: int = 32,
    steps: int = 3,
    scores_only: bool = False,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """How a circuit is wired: which of its heads, the MLPs and the embedding feed which, and the logits.

    An edge is what one sender gives one input of one receiver, as in `patch_paths`, and it is cut by putting the
    donors' mean in its place. Every head outside the circuit is mean-ablated throughout, so the edges describe the
    circuit on its own. In the whole model other heads may stand in for an edge; `patch_paths` shows that.

    Args:
        found: The result of `find_heads` on this model. Its task is used, on prompts that did not select the circuit.
        prompts: How many judge the edges. Half as many others score and choose them. A search on your own samples has
            only those that judged its circuit, and they are divided in the same way.
        leaders: How many edges to patch exactly: those of highest score, and the best into and out of each head.
        steps: Of the integration, from the circuit as it is to the circuit with all edges cut.
        scores_only: Stop after the scores.
        format: By default the search's. Another shows how the same heads are wired for that format.
        seed: Draws the prompts, the donors and the random edges.
        model, memory_gb, progress: As in `extract`.

    Returns:
        Along `edge`, with the coordinates `sender`, `receiver` and `input`: the `score`, an edge's estimated part in
        the rise of the loss when all are cut, in nats; `chosen`, the edges that are kept; and for the `exact` leaders a
        sweep's `effect[edge, measure]`, `clear`, `broken`, `rank` and `confirmed`. `kept` is the share of the `gain`
        that is left with only the chosen edges, `circuit_kept` with all edges, and `random_kept` when each input has
        as many random senders; `beats_random` compares the first with the last. `node_kind` and `node_layer` describe
        each `node`. If `does_task` is False, there is no gain to explain, and there are no edges.

    Raises:
        InputError: If `found` is no search on this model; if a gradient is not finite; or if the model's residual
            stream is not a sum of what its parts write.
    """
    require_result(found, "the result of find_heads", "circuit", "kind", "does_task")
    whole_number("prompts", prompts, least=LEAST_PROMPTS)
    settings = {"prompts": prompts, "leaders": whole_number("leaders", leaders), "steps": whole_number("steps", steps)}
    task = Task.following(found, "wiring", prompts + prompts // 2, seed)
    task = replace(task, format=chosen_format(format, found))
    scoring = max(2, len(task.values) // 3)

    with open_probe(model, task.at_usual_lengths(scored=True), memory_gb=memory_gb) as probe:
        require_same_model(found, probe)
        result = task.samples.rename({"n": "truth_length"} if "n" in task.samples.dims else {})
        result = result.assign(selected=("prompt", np.arange(len(task.values)) < scoring))
        traced = _no_edges()
        if found["circuit"].any():
            runs = steps * scoring
            if not scores_only:
                runs += USUAL_CHOOSING_RUNS * scoring + JUDGING_RUNS * (len(task.values) - scoring)
            with counting_runs("wiring", runs, progress) as done:
                traced = _Tracer(probe, found, done).trace(scoring, leaders, steps, scores_only, progress)
    result = result.merge(traced).assign_attrs(scoring_prompts=scoring, judging_prompts=len(task.values) - scoring)
    return recorded(result, probe.provenance, seed=seed, scores_only=scores_only, **settings)


def _no_edges() -> xr.Dataset:
    labels = {name: ("edge", np.array([], dtype=str)) for name in ("edge", "sender", "receiver", "input")}
    marks = {name: ("edge", np.array([], dtype=bool)) for name in ("chosen", "exact", "confirmed")}
    return xr.Dataset(marks | {"score": ("edge", np.array([])), "does_task": False}, labels)


class _Tracer:
    def __init__(self, probe: Probe, found: xr.Dataset, done: Callable[[int], object]) -> None:
        graph, circuit = Graph(probe.adapter), found["circuit"].transpose("layer", "head").values
        heads = [node for node in graph.nodes if node.kind == "head"]
        outside = [head for head in heads if not circuit[head.layer, head.head]]
        self._probe, self._found, self._done = probe, found, done
        self._wiring = Wiring.among(graph, [node for node in graph.nodes if node not in outside])

        # One pass of the donors serves all three gates.
        senders = Gate.over(probe, np.array(graph.nodes[:-1]), Ablation(seed=probe.task.seed))
        self._heads = replace(senders, sites=np.array(heads))
        background = replace(senders, sites=np.array(outside)) if outside else None
        self._edges = EdgeGate(self._wiring.edges, senders.replacement, senders.heads, graph=graph).under(background)

    def _trial(self, prompts: slice) -> Trial:
        """Its gain is that of a search: what mean-ablating every head costs."""
        probe = self._probe.part(prompts)
        return Trial(probe, self._heads, read_trajectory(probe), self._done)

    def trace(self, scoring: int, leaders: int, steps: int, scores_only: bool, progress: bool) -> xr.Dataset:
        selecting = self._trial(slice(scoring))
        if not scores_only and selecting.gain.mean() < LEAST_GAIN:
            return _no_edges()
        midpoints = (np.arange(steps) + 0.5) / steps
        scores = mean_interval(gate_gradients(selecting.probe, self._edges, selecting.loss, [*midpoints], self._done))
        result = self._labelled().assign(with_interval("score", ("edge",), scores))
        if not scores_only:
            chosen, judging = self._choose(selecting, scores.value), self._trial(slice(scoring, None))
            result = result.assign(chosen=("edge", chosen), does_task=True).assign(self._judge(judging, chosen))
            result = result.assign(self._patch(judging, self._wiring.leaders(scores.value, leaders), progress))
        return with_donors(result, self._heads)

    def _kept(self, trial: Trial, sets: list[np.ndarray]) -> Float[np.ndarray, "cell prompt"]:
        """The gain that is left with only these edges."""
        return trial.gain - trial.cost(trial.pdfs([~each for each in sets], self._edges))

    def _choose(self, trial: Trial, scores: Scores) -> EdgeSet:
        # A circuit can do better than the model that it came from, and the edges need not.
        needed = SELECTION_SHARE * min(self._kept(trial, [np.ones(len(scores), dtype=bool)]).mean(), trial.gain.mean())
        return self._wiring.fewest(scores, lambda edges: bool(self._kept(trial, [edges]).mean() >= needed))

    def _judge(self, trial: Trial, chosen: EdgeSet) -> dict[str, Any]:
        random = self._wiring.rewired(chosen, len(trial.gain), self._probe.task.seed)
        kept, circuit_kept, random_kept = (self._kept(trial, [each])[0] for each in (chosen, chosen | True, random))
        judged: dict[str, Any] = with_interval("gain", (), mean_interval(trial.gain))
        for name, share in {"kept": kept, "circuit_kept": circuit_kept, "random_kept": random_kept}.items():
            judged |= with_interval(name, (), ratio_interval(share, trial.gain))
        return judged | {"beats_random": bool(mean_interval(kept - random_kept).low > 0)}

    def _patch(self, trial: Trial, leaders: EdgeSet, progress: bool) -> dict[str, xr.DataArray]:
        gate, names = replace(self._edges, sites=self._wiring.edges[leaders]), self._labelled()["edge"].values
        effects = effects_of_each(
            trial.probe, gate, leaders[leaders], {}, labels={"edge": names[leaders]}, progress=progress
        )
        effects = with_verdicts(effects, LEAST_SHARE_OF_LARGEST)
        return {
            name: effects[name].reindex(edge=names, fill_value=False if effects[name].dtype == bool else np.nan)
            for name in PER_EDGE
        }

    def _labelled(self) -> xr.Dataset:
        wiring = self._wiring
        names = np.array([node.name for node in wiring.nodes])
        ends = {"sender": names[wiring.sender], "receiver": names[wiring.receiver]}
        ends["input"] = np.array([edge.input for edge in wiring.edges])
        labels = [f"{a} > {b} {name}".removesuffix(" in") for a, b, name in zip(*ends.values(), strict=True)]
        nodes = {
            "node_kind": ("node", [self._kind(node) for node in wiring.nodes]),
            "node_layer": ("node", [node.layer for node in wiring.nodes]),
        }
        return xr.Dataset(nodes, {"edge": labels, "node": names} | {name: ("edge", end) for name, end in ends.items()})

    def _kind(self, node: Site) -> str:
        return node.kind if node.head is None else str(self._found["kind"].sel(layer=node.layer, head=node.head).item())
