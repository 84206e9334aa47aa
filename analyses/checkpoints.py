"""Follow the dispersive heads across checkpoints, such as the steps of one training run.

    python analyses/checkpoints.py EleutherAI/pythia-160m --revisions step1000 step8000 step143000
    python analyses/checkpoints.py runs/checkpoint-500 runs/checkpoint-1000

Every checkpoint is searched on the same prompts. Some published revisions hold the same weights under two names, which
would look like a plateau in training, so a repeat is named and is not searched or counted twice.
"""

import argparse
import gc
from pathlib import Path

from common import heads_in, interval, table

import dispersive_heads as dh


def options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="Hugging Face names or local folders, in the order of training")
    parser.add_argument("--revisions", nargs="+", default=[None], help="branches, tags or commits of each model")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--allow-bin", action="store_true", help="read .bin weights with the weights-only loader")
    parser.add_argument("--out", type=Path, default=Path("results/checkpoints"), help="where searches are kept")
    return parser.parse_args(arguments)


def search_all(args):
    """The search of each distinct checkpoint, and for each repeat the earlier checkpoint that has its weights."""
    searches, repeats, first_with = {}, {}, {}
    for name in args.models:
        for revision in args.revisions:
            label = name if revision is None else revision if len(args.models) == 1 else f"{name}@{revision}"
            model = dh.load_model(
                name, revision=revision, device=args.device, dtype=args.dtype, allow_bin=args.allow_bin
            )
            checksum = dh.extract(model, [0], lengths=[1], progress=False).attrs["weights_checksum"]
            if checksum in first_with:
                repeats[label] = first_with[checksum]
            else:
                first_with[checksum] = label
                searches[label] = search(model, checksum, args)
            del model  # before the next is loaded beside it
            gc.collect()
    return searches, repeats


def search(model, checksum, args):
    """Kept by the weights and not by their name, since a branch can move."""
    path = args.out / f"{checksum}-{args.prompts}-prompts-seed{args.seed}.nc"
    if not path.exists():
        dh.save(dh.find_heads(model, prompts=args.prompts, seed=args.seed), path)
    return dh.load(path)


def dispersive(found):
    return heads_in(found["circuit"] & (found["kind"] == "dispersive"))


def overview(searches):
    rows, previous = [], None
    for label, found in searches.items():
        circuit = heads_in(found["circuit"])
        rows.append(
            {
                "checkpoint": label,
                "does the task": "yes" if found["does_task"] else "no",
                "gain, nats": interval(found, "gain"),
                "circuit's heads": len(circuit),
                "also in the one before": "" if previous is None else len(set(circuit) & set(previous)),
                "dispersive": ", ".join(dispersive(found)) or "none",
            }
        )
        previous = circuit
    return rows


def histories(searches):
    """A row for each head that is ever a dispersive member of the circuit."""

    def state(found, name):
        layer, head = map(int, name.split("."))
        if layer >= found.sizes["layer"] or head >= found.sizes["head"]:
            return "absent"
        own = found.isel(layer=layer, head=head)
        return f"{own['kind'].item()}{', in the circuit' * bool(own['circuit'])}"

    followed = dict.fromkeys(name for found in searches.values() for name in dispersive(found))
    return [{"head": name} | {label: state(found, name) for label, found in searches.items()} for name in followed]


def main(arguments=None):
    searches, repeats = search_all(options(arguments))
    for label, first in repeats.items():
        print(f"{label} has the same weights as {first}, and is left out.\n")
    table(overview(searches))
    if rows := histories(searches):
        table(rows)


if __name__ == "__main__":
    main()
