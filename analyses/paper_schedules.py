"""Bandwidth and shape schedules, and the fitted kernels (the paper's Fig. 6-7 and 17-28)."""

from common import GAUSSIANS, UNIFORMS, interval, options, seen, show, table, trajectory

import dispersive_heads as dh

args = options(__doc__)
fits = {target: dh.fit_kernel(trajectory(args, target)) for target in GAUSSIANS | UNIFORMS}
for name, family in {"Gaussian": GAUSSIANS, "Uniform": UNIFORMS}.items():
    show(args, f"{name} schedules", dh.plot.schedule({target: fits[target] for target in family}))
for target in ("narrow Gaussian", "wide Gaussian", "narrow uniform", "wide uniform"):
    runs = {"model": trajectory(args, target).isel(prompt=0), "fitted KDE": seen(fits[target]).isel(prompt=0)}
    show(args, f"{target}, fit", dh.plot.inpca(dh.inpca(runs)))
    show(args, f"{target}, kernel", dh.plot.kernel(fits[target]))
table(
    [
        {
            "target": target,
            "median residual": float(fit.residual.median()),
            **{f"{name} exponent": interval(dh.schedule(fit), f"{name}_exponent") for name in ("bandwidth", "width")},
        }
        for target, fit in fits.items()
    ]
)
