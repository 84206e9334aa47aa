"""Search each model for its circuit, and print the table of circuits in docs/findings.md."""

from common import columns_table, head_names, interval, model_named, parser, saved, short

import dispersive_heads as dh

arguments = parser(__doc__, several=True)
arguments.add_argument("--match", choices=["truth", "model"], default="truth")
arguments.add_argument("--seeds", type=int, default=1)
args = arguments.parse_args()

SHARES = ("kept", "lost", "kl_removed")


def about_faithfulness(found):
    shares = [form.format(name) for form in ("{}", "random_{}", "resampled_{}", "{}_area") for name in SHARES]
    return {
        "gain (nats)": interval(found, "gain"),
        "heads": f"{int(found.circuit.sum())} of {found.circuit.size}",
        **{name: interval(found, name, ".0%") for name in shares},
        **{f"width, n = {n}": interval(found.sel(length=n), "width_ratio_by_n") for n in found.length.values},
    }


def about_members(found):
    members = found.circuit & (found.kind == "dispersive")
    row = {
        "circuit": head_names(found.circuit),
        **{f"favour near {reach}": head_names(members & (found.reach == reach)) for reach in ("numbers", "digits")},
        "not settled": head_names(members & ~found.settled),
        "induction heads in it": head_names(found.circuit & (found.kind == "induction")),
        **{trend: head_names(members & found[trend]) for trend in ("narrows", "widens", "grows")},
    }
    if args.seeds > 1:
        row["sizes by seed"] = found.size_by_seed.values.tolist()
        for times in range(args.seeds, 0, -1):
            row[f"chosen {times} times"] = head_names((found.chosen_share * args.seeds).round() == times)
    return row


def search(model):
    name, options = f"circuit {args.match} {args.seeds}", {"match": args.match, "seeds": args.seeds}
    return saved(args, model, name, lambda: dh.find_heads(model_named(model), **options))


searches = {short(model): search(model) for model in args.model}
columns_table(
    {name: about_faithfulness(found) | about_members(found) for name, found in searches.items() if found.does_task}
)
