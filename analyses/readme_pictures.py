"""The README's pictures, from the folder of a `dispersive-heads run`."""

import argparse
from pathlib import Path

import numpy as np

import dispersive_heads as dh

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--out", type=Path, default=Path("docs"))
args = parser.parse_args()

found, run = (dh.load(args.folder / f"{name}.nc") for name in ("heads", "trajectory"))
leader = np.unravel_index(np.argmax(found.attribution.values), found.attribution.shape)
dh.plot.export(dh.plot.overview(run, found), args.out / "overview.png", scale=1.5)
dh.plot.export(dh.plot.head_map(found), args.out / "heads.png", scale=1.5)
dh.plot.export(dh.plot.head_card(found, *leader), args.out / "card.png", scale=1.5)
