"""Gaussian and uniform targets beside the classical estimators (the paper's Fig. 3-4 and 40-41)."""

from common import GAUSSIANS, UNIFORMS, options, seen, show, table, trajectory

import dispersive_heads as dh

args, rows = options(__doc__), []
for target in GAUSSIANS | UNIFORMS:
    run = trajectory(args, target)
    runs = {
        "model": run,
        "KDE, C = 1": seen(dh.estimators.kde(run)),
        "KDE, Silverman": seen(dh.estimators.kde(run, "silverman")),
        "histogram": dh.estimators.histogram(run),
    }
    show(args, target, dh.plot.inpca(dh.inpca({name: each.isel(prompt=0) for name, each in runs.items()})))
    final = {name: float(dh.score(each.isel(n=[-1])).hellinger.mean()) for name, each in runs.items()}
    rows.append({"final distance to the truth": target} | final)
scored = {name: dh.score(each) for name, each in runs.items()}
show(args, f"{target}, scores", dh.plot.scores(scored))
show(args, f"{target}, calibration", dh.plot.calibration(scored))
table(rows)
