"""The scripts that run every verb, and that follow heads across checkpoints."""

import importlib
from pathlib import Path

import jobs
import numpy as np
import pytest
import tiny

import dispersive_heads as dh


@pytest.mark.parametrize("name", jobs.JOBS)
def test_both_model_classes_give_a_job_the_same_numbers(name):
    first, last = (np.asarray(jobs.JOBS[name](tiny.pair("llama", tiny.CLASSES[index])[1])) for index in (0, -1))
    assert np.isfinite(first).any()
    np.testing.assert_allclose(first, last, **jobs.TOLERANCE)


def test_a_briefly_trained_model_gets_a_whole_search():
    model = dh.load_model(jobs.trained_checkpoint(), tokenizer=tiny.tokenizer())
    assert np.isfinite(jobs.SEARCH["find_heads"](model)[-1])


def test_checkpoints_with_the_same_weights_are_noticed_and_searched_once(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "analyses")
    script = importlib.import_module("checkpoints")
    for branch, digit, seed in [("step0", "a", 0), ("step1", "b", 0), ("step8", "c", 1)]:
        tiny.checkpoint(seed=seed).save_pretrained(folder := hub(branch, digit))
        tiny.tokenizer().save_pretrained(folder)
    script.main(["owner/model", "--revisions", "step0", "step1", "step8", "--prompts", "4", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "step1 has the same weights as step0" in printed
    assert [line.split(" | ")[:2] for line in printed.splitlines() if "| step" in line] == [
        ["| step0", "no"],
        ["| step8", "no"],
    ]
    early, late = (dh.load(path) for path in tmp_path.glob("*.nc"))

    late["circuit"][1, 2], late["kind"] = True, late["kind"].copy(data=np.full(late["kind"].shape, "dispersive"))
    assert script.histories({"early": early, "late": late}) == [
        {"head": "1.2", "early": early["kind"][1, 2].item(), "late": "dispersive, in the circuit"}
    ]
