"""The Bayesian histogram under several priors, beside the model (the paper's Fig. 39)."""

from common import options, show, table, trajectory

import dispersive_heads as dh

args, rows = options(__doc__), []
for target in ("narrow Gaussian", "wide Gaussian"):
    run = trajectory(args, target).isel(prompt=0)
    runs = {"model": run} | {f"alpha = {alpha}": dh.estimators.histogram(run, alpha) for alpha in (0.01, 0.1, 1, 10)}
    show(args, f"{target}, priors", dh.plot.inpca(dh.inpca(runs)))
    final = {name: float(dh.score(each).hellinger[0, -1]) for name, each in runs.items()}
    rows.append({"final distance to the truth": target} | final)
table(rows)
