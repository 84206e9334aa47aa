"""Search each model for dispersive induction heads, run the controls, and print the tables of docs/findings.md."""

import numpy as np
from common import interval, kept, model_named, parser, short, show, table

import dispersive_heads as dh

arguments = parser(__doc__, several=True)
arguments.add_argument("--seeds", type=int, nargs="+", default=[0])
arguments.add_argument("--prompts", type=int, default=64, help="to select the circuit, and as many to judge it")
args = arguments.parse_args()


def search(model, seed):
    name = f"heads {args.prompts} seed {seed}"
    return kept(args, model, name, lambda: dh.find_heads(model_named(model), prompts=args.prompts, seed=seed))


def controls_of(model, found):
    name, options = (
        f"controls {args.prompts} seed {found.seed}",
        {"prompts": max(2, args.prompts // 4), "seed": int(found.seed)},
    )
    return kept(args, model, name, lambda: dh.kernel_controls(model_named(model), found, **options))


def circuit_row(model, found, first):
    dispersive = found.kind == "dispersive"
    return {
        "model": short(model),
        "seed": found.seed,
        "gain": float(found.gain),
        "circuit": f"{int(found.circuit.sum())} of {found.circuit.size}",
        **{name.replace("_", " "): interval(found, name, ".0%") for name in ("kept", "lost")},
        "random kept": f"{float(found.random_kept):.0%}",
        "random lost": f"{float(found.random_lost):.0%}",
        "dispersive, in circuit": f"{int(dispersive.sum())}, {int((dispersive & found.circuit).sum())}",
        "labels changed": int((found.kind != first.kind).sum()),
        "width error": f"{float(found.width_error):.0%}",
    }


def head_rows(found, controls):
    for layer, head in sorted(
        np.argwhere(controls.tried.values).tolist(), key=lambda at: -found.attribution.values[*at]
    ):
        one, tried = found.sel(layer=layer, head=head), controls.sel(layer=layer, head=head)
        channel = one.sel(channel=one.evidence.item()) if one.evidence.item() else None
        yield {
            "head": f"{layer}.{head}",
            "kind": one.kind.item(),
            "evidence": one.evidence.item(),
            "peak": "" if channel is None else float(channel.peak),
            "neighbours": "" if channel is None else float(channel.neighbours),
            "attribution": float(one.attribution),
            **{name: float(tried[f"{name}_effect"]) for name in ("direct", "indirect")},
            **{name: float(tried[f"{name}_share"]) for name in ("location", "spread")},
        }


def kernel_row(model, found, controls):
    """Over the dispersive kernels of the circuit's heads."""
    kernels = found.dispersive & found.circuit
    peak, width = (each.where(kernels) for each in (found.profile_by_n.sel(offset=0), found.width_by_n))
    narrower, wider = (int((kernels & clear).sum()) for clear in (found.narrowing_low > 0, found.narrowing_high < 0))
    return {
        "model": short(model),
        "kernels": int(kernels.sum()),
        "narrow, widen": f"{narrower}, {wider}",
        "width, n to 8": float(width.isel(n=0).median()),
        "width, n to 64": float(width.isel(n=-1).median()),
        "peak ratio": float((peak.isel(n=-1) / peak.isel(n=0)).median()),
        "decade carry": float(found.decade_carry.where(kernels).median()),
        **{
            f"impulse width, n = {n}": interval(controls.sel(run="model", n=n), "impulse_width", ".1f") for n in (4, 32)
        },
        "impulse mass, n = 32": " / ".join(f"{mass:.2f}" for mass in controls.impulse_mass.sel(n=32).values),
    }


def dose_rows(model, controls):
    for name in controls.group.values[controls.group_size > 0]:
        group = controls.sel(group=name)
        yield {
            "model": short(model),
            "group": f"{name} ({int(group.group_size)})",
            "dose 0": interval(group.sel(dose=0), "dose_width_change", "+.1f"),
            "dose 0, free temperature": interval(group.sel(dose=0), "dose_tempered_width_change", "+.1f"),
            "dose 1.5": interval(group.sel(dose=1.5), "dose_width_change", "+.1f"),
        }


circuits, kernels, doses, jitters = [], [], [], []
for model in args.model:
    searches = [search(model, seed) for seed in args.seeds]
    found = searches[0]
    print(f"{model}: {found.summary}\n")
    if found.does_task:
        controls = controls_of(model, found)
        table(list(head_rows(found, controls)))
        circuits += [circuit_row(model, each, found) for each in searches if each.does_task]
        kernels.append(kernel_row(model, found, controls))
        doses += dose_rows(model, controls)
        jitters.append(
            {"model": short(model)}
            | {f"d = {d}": interval(found.sel(jitter=d), "jitter_boost") for d in found.jitter.values}
        )
        show(args, "Heads", dh.plot.head_map(found), model)
        show(args, "Dose", dh.plot.dose(controls), model)
for rows in filter(None, (circuits, kernels, doses, jitters)):
    table(rows)
