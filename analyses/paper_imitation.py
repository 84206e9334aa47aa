"""What the bespoke KDE can and cannot imitate (the paper's Fig. 8-11), and the rival accounts of the model."""

from common import options, seen, show, table, trajectory

import dispersive_heads as dh

args = options(__doc__)
run = trajectory(args, "narrow Gaussian")
runs = {"model": run, "Gaussian KDE": dh.estimators.kde(run), "histogram": dh.estimators.histogram(run)}
fits = {f"{name}, imitated": seen(dh.fit_kernel(each)) for name, each in runs.items()}
show(args, "Imitation schedules", dh.plot.schedule(fits))
show(args, "Imitations", dh.plot.inpca(dh.meta_inpca(runs | fits)))
show(args, "Rivals", dh.plot.accounts(dh.compare_accounts(run.isel(n=slice(2, None, 6)))))
table(
    [
        {"fit": name, "median residual": float(fit.residual.median()), "on a bound": float(fit.on_bound.mean())}
        for name, fit in fits.items()
    ]
)
