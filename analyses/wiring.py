"""The findings in docs/wiring.md: a circuit's edges, what feeds its dispersive heads, the MLPs, and the depth."""

import json
from pathlib import Path

import numpy as np
from common import interval, model_named, parser, saved, show, study_folder, table

import dispersive_heads as dh

arguments = parser(__doc__)
arguments.add_argument("--found", type=Path, help="a saved search; by default the one that findings.py made")
arguments.add_argument("--prompts", type=int, default=32)
args = arguments.parse_args()

LENGTHS = [4, 8, 16, 32]
NEW = dh.targets.gaussian((25, 75), (2, 8)).sample(32, prompts=args.prompts, seed=3)
# On repeated random tokens, the share of its attention that makes a head a previous-token or an induction head.
LEAST_SCORE = 0.3
CONTROL_HEADS = 3

found = dh.load(args.found or study_folder(args, args.model, 0) / "heads.nc")


def stage(name, verb, *inputs, **options):
    return saved(args, args.model, name, lambda: verb(model_named(args.model), *inputs, **options))


def heads(mask):
    return [(int(layer), int(head)) for layer, head in np.argwhere(np.asarray(mask))]


def names(pairs):
    return ", ".join(f"{layer}.{head}" for layer, head in pairs)


def sources(receivers):
    """Previous-token heads; as many others from their layers, as a control; and the embedding with the first MLP."""
    before = found.layer < max(layer for layer, _ in receivers)
    is_previous = (found.previous_token_score > LEAST_SCORE) & before
    previous, rng, others = heads(is_previous), np.random.default_rng(0), []
    for layer in np.unique([layer for layer, _ in previous]):
        rest = np.flatnonzero(~is_previous.sel(layer=layer).values)
        others += [(int(layer), int(head)) for head in rng.permutation(rest)[: int(is_previous.sel(layer=layer).sum())]]
    return {"previous-token heads": previous, "as many other heads": others, "embedding and MLP 0": ["embed", "mlp0"]}


def pattern_of(receivers):
    """What the heads' keys and values read, by group of senders."""
    tag, groups = names(receivers), sources(receivers)
    print(f"into {tag}; previous-token heads: {names(groups['previous-token heads'])}\n")
    paths = stage(f"inputs {tag}", dh.patch_paths, NEW, receiver=receivers, senders=groups, inputs=["k", "v"])
    table(
        [
            {"senders": sender, "input": name}
            | {
                measure: interval(paths.sel(sender=sender, input=name, measure=measure), "effect", ".3f")
                for measure in ("cross_entropy", "hellinger")
            }
            for sender in paths.sender.values
            for name in paths.input.values
        ]
    )


wiring = stage("wiring", dh.trace_circuit, found, prompts=args.prompts)
print(f"{int(wiring.chosen.sum())} of {wiring.sizes['edge']} edges, {json.loads(wiring.settings)}\n")
table([{name: interval(wiring, name) for name in ("gain", "kept", "circuit_kept", "random_kept")}])
print(dh.table(wiring)[["effect", "effect_low", "effect_high", "score", "confirmed"]].round(3).to_string(), end="\n\n")
show(args, "Wiring", dh.plot.wiring(wiring))

dispersive = heads(found.circuit & (found.kind == "dispersive"))
pattern_of(dispersive)
# The model's best classical induction heads show what the same patches find where the wiring is known.
ranked = np.argsort(-found.induction_score.values, axis=None)[:CONTROL_HEADS]
pattern_of(sorted(divmod(int(at), found.sizes["head"]) for at in ranked))

# What reaches the logits directly from the dispersive heads, and what the MLPs from there on make of it.
late = [f"mlp{layer}" for layer in range(dispersive[0][0], found.sizes["layer"])]
outside = np.argwhere(~found.circuit.values & (found.layer >= dispersive[0][0]).values[:, None])
others = [tuple(pair) for pair in np.random.default_rng(0).permutation(outside)[: len(dispersive)].tolist()]
groups = {"dispersive heads": dispersive, "as many other heads": others}
routes = {
    "logits": stage("to logits", dh.patch_paths, NEW, receiver="logits", senders=groups | {"late MLPs": late}),
    "late MLPs": stage("to MLPs", dh.patch_paths, NEW, receiver=late, senders=groups),
}
table(
    [
        {"senders": sender, "receiver": receiver}
        | {
            measure: interval(paths.sel(sender=sender, input="in", measure=measure), "effect")
            for measure in ("cross_entropy", "hellinger", "width")
        }
        for receiver, paths in routes.items()
        for sender in paths.sender.values
    ]
)

depth = stage("depth", dh.layer_lens, NEW, lengths=LENGTHS)
table(
    [
        {"layer": int(layer)}
        | {name: interval(depth.sel(layer=layer), name) for name in ("mean_loss", "advantage", "width_ratio")}
        | {name: bool(depth[name].sel(layer=layer)) for name in ("informed", "formed", "width_settled")}
        for layer in depth.layer.values
    ]
)
show(args, "Depth", dh.plot.depth(depth))
