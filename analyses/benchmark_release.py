"""The rows of the benchmark that hold this checkout to an earlier one. Each side runs in a process of its own."""

import json
import tempfile
from pathlib import Path

from common import interval, model_named
from timing import Row, python, timed

import dispersive_heads as dh

HERE = Path(__file__).parents[1]
# Neither search has seen these.
JUDGING = dh.targets.gaussian((25, 75), (2, 8)).sample(32, prompts=32, seed=2024)
SEARCH = """
import json, sys, time
import numpy, dispersive_heads as dh
model, find_heads = dh.load_model(sys.argv[1]), dh.find_heads
start = time.process_time()
found = find_heads(model)
print(json.dumps([time.process_time() - start, numpy.argwhere(found["circuit"].values).tolist()]))
"""


def search(args):
    def in_checkout(checkout):
        seconds, heads = json.loads(python("-c", SEARCH, args.model, checkout=checkout).splitlines()[-1])
        judged = dh.evaluate_circuit(model_named(args.model), [tuple(head) for head in heads], JUDGING)
        return seconds, f"{len(heads)} heads keep {interval(judged, 'kept')}"

    (ours, our_circuit), (theirs, their_circuit) = in_checkout(HERE), in_checkout(args.release)
    yield Row("`find_heads`", "the release", ours, theirs, f"{our_circuit}; the release's {their_circuit}", "2x")


def _study(args, *options):
    def in_checkout(checkout):
        with tempfile.TemporaryDirectory() as folder:
            command = ["-m", "dispersive_heads", "run", "--model", args.model, "--out", Path(folder, "run"), *options]
            return timed(lambda: python(*command, checkout=checkout)).seconds

    return in_checkout(HERE), in_checkout(args.release)


def run(args):
    yield Row("`run`", "the release's, which does less", *_study(args), target="0.8x")


def quick(args):
    yield Row("`run --quick`", "the release's, which does less", *_study(args, "--quick"), target="1x")
