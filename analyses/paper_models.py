"""Several models on the same prompts (the paper's Fig. 12-13)."""

from common import options, short, show, trajectory

import dispersive_heads as dh

args = options(__doc__, several=True)
targets = ("narrow Gaussian", "wide Gaussian")
runs = {(model, target): trajectory(args, target, model) for model in args.model for target in targets}
for target in targets:
    named = {short(model): runs[model, target] for model in args.model}
    show(args, target, dh.plot.inpca(dh.inpca({name: run.isel(prompt=0) for name, run in named.items()})), "compared")
fits = {f"{name}, imitated": dh.fit_kernel(run) for name, run in named.items()}
samples = runs[args.model[0], target]
classical = {"Gaussian KDE": dh.estimators.kde(samples), "histogram": dh.estimators.histogram(samples)}
show(args, f"{target}, all", dh.plot.inpca(dh.meta_inpca(named | fits | classical)), "compared")
