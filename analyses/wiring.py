"""The findings in docs/wiring.md: a circuit's edges, what feeds its dispersive heads, the MLPs, and the depth."""

from collections import Counter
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
# On repeated random tokens, the share of its attention that makes a head a previous-token head.
LEAST_SCORE = 0.3
CONTROL_HEADS = 3

found = dh.load(args.found or study_folder(args, args.model, 0) / "heads.nc")


def stage(name, verb, *inputs, **options):
    return saved(args, args.model, name, lambda: verb(model_named(args.model), *inputs, **options))


def heads(mask):
    return [(int(layer), int(head)) for layer, head in np.argwhere(np.asarray(mask))]


def names(pairs):
    return ", ".join(f"{layer}.{head}" for layer, head in pairs)


def matched(chosen):
    """As many other heads from each of the same layers."""
    rng, others = np.random.default_rng(0), []
    for layer, count in Counter(layer for layer, _ in chosen).items():
        rest = [(layer, head) for head in rng.permutation(found.sizes["head"]).tolist() if (layer, head) not in chosen]
        others += rest[:count]
    return others


def effects(labelled, measures=("cross_entropy", "hellinger")):
    """A row for each sender and input of each path patch."""
    table(
        [
            {"patch": label, "senders": sender, "input": name}
            | {each: interval(paths.sel(sender=sender, input=name, measure=each), "effect", ".3f") for each in measures}
            for label, paths in labelled.items()
            for sender in paths.sender.values
            for name in paths.input.values
        ]
    )


def keys_and_values(receivers):
    last = max(layer for layer, _ in receivers)
    earlier = [head for head in previous if head[0] < last]
    groups = {"previous-token heads": earlier, "as many other heads": matched(earlier)}
    groups |= {"embedding and MLP 0": ["embed", "mlp0"], "later MLPs": [f"mlp{layer}" for layer in range(1, last)]}
    return stage(f"into {names(receivers)}", dh.patch_paths, NEW, receiver=receivers, senders=groups, inputs=["k", "v"])


def beyond_control(paths):
    """How much further the previous-token heads' paths into the keys move the density than the other heads' do."""
    pair = {
        name: paths.sel(sender=[name]).assign_coords(sender=["heads"]) for name in paths.sender.values[1::-1].tolist()
    }
    return interval(dh.compare(pair).sel(input="k", measure="hellinger").squeeze(), "difference", ".3f")


wiring = stage("wiring", dh.trace_circuit, found, prompts=args.prompts)
print(f"{int(wiring.chosen.sum())} of {wiring.sizes['edge']} edges\n")
table([{name: interval(wiring, name) for name in ("gain", "kept", "circuit_kept", "random_kept")}])
print(dh.table(wiring)[["effect", "effect_low", "effect_high", "score", "confirmed"]].round(3).to_string(), end="\n\n")

dispersive = heads(found.circuit & (found.kind == "dispersive"))
previous = heads(found.previous_token_score > LEAST_SCORE)
# The best classical induction heads show what the same patches find where the wiring is known.
scores = found.induction_score.where(found.kind != "dispersive", 0).values
induction = heads(scores >= np.sort(scores, axis=None)[-CONTROL_HEADS])
print(f"dispersive: {names(dispersive)}\nprevious-token: {names(previous)}\ninduction: {names(induction)}\n")
inputs = {"into dispersive heads": keys_and_values(dispersive), "into induction heads": keys_and_values(induction)}
effects(inputs)
table([{label: beyond_control(paths) for label, paths in inputs.items()}])

# What reaches the logits directly from the dispersive heads, and what the MLPs from there on make of it.
late = [f"mlp{layer}" for layer in range(dispersive[0][0], found.sizes["layer"])]
groups = {"dispersive heads": dispersive, "as many other heads": matched(dispersive)}
into = {"logits": ("logits", groups | {"late MLPs": late}), "late MLPs": (late, groups)}
effects(
    {
        f"into {label}": stage(f"into {label}", dh.patch_paths, NEW, receiver=receiver, senders=senders)
        for label, (receiver, senders) in into.items()
    },
    ("cross_entropy", "hellinger", "width"),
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
show(args, "Wiring", dh.plot.wiring(wiring))
show(args, "Depth", dh.plot.depth(depth))
