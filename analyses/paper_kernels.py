"""KDEs of several kernel shapes beside the model (the paper's Fig. 16)."""

from common import options, seen, show, table, trajectory

import dispersive_heads as dh

args = options(__doc__)
run = trajectory(args, "narrow Gaussian").isel(prompt=0)
kernels = ("exponential", "gaussian", "epanechnikov", "tophat")
runs = {"model": run} | {kernel: seen(dh.estimators.kde(run, kernel=kernel)) for kernel in kernels}
show(args, "Kernel shapes", dh.plot.inpca(dh.inpca(runs)))
distances = dh.meta_inpca(runs).distance.isel(point=0) / args.samples
table([{"kernel": kernel, "mean distance to the model": float(distances.sel(other=kernel))} for kernel in kernels])
