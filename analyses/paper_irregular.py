"""Random and heavy-tailed targets (the paper's Fig. 29-38)."""

from common import HEAVY, RANDOM, TARGETS, options, seen, show, table, trajectory

import dispersive_heads as dh

args, fits, rows = options(__doc__), {}, []
for target in RANDOM | HEAVY:
    run = trajectory(args, target)
    fit = fits[target] = dh.fit_kernel(run)
    runs = {"model": run, "fitted KDE": seen(fit), "Gaussian KDE": seen(dh.estimators.kde(run))}
    embedding = dh.inpca({name: each.isel(prompt=0) for name, each in runs.items()})
    show(args, target, dh.plot.inpca(embedding))
    rows.append(
        {
            "target": target,
            "curvature": f"{dh.targets.curvature(100 * TARGETS[target].pdf):.3g}",
            "two components": float(embedding.explained[:2].sum()),
            "median residual": float(fit.residual.median()),
            "final distance to the truth": float(dh.score(run.isel(n=[-1])).hellinger.mean()),
        }
    )
show(args, "Random schedules", dh.plot.schedule({target: fits[target] for target in RANDOM}))
roughest = list(RANDOM)[-1]
show(args, f"{roughest}, density", dh.plot.density(trajectory(args, roughest), fits[roughest]))
table(rows)
