"""Plain PCA, and InPCA under other distances (the paper's Fig. 14-15)."""

from common import options, seen, show, table, trajectory

import dispersive_heads as dh

args, rows = options(__doc__), []
run = trajectory(args, "narrow Gaussian").isel(prompt=0)
runs = {"model": run, "Gaussian KDE": seen(dh.estimators.kde(run)), "histogram": dh.estimators.histogram(run)}
for distance in ("hellinger", "euclidean", "bhattacharyya", "symmetric_kl"):
    embedding = dh.inpca(runs, distance=distance)
    show(args, f"Narrow Gaussian, {distance}", dh.plot.inpca(embedding, 3 if distance == "symmetric_kl" else 2))
    shares = {"two components": embedding.explained[:2], "imaginary": embedding.explained.where(embedding.imaginary)}
    rows.append({"distance": distance} | {name: float(share.sum()) for name, share in shares.items()})
table(rows)
