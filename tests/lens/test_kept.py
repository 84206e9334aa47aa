import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads.lens import kept
from dispersive_heads.lens.engine.paths import FastPath

SAMPLES = [[0, 7, 99, 50, 49], [88, 88, 3, 41, 9]]
MEAN = dh.Ablation([(1, 2)])
every_class = pytest.mark.parametrize("kind", tiny.CLASSES)


@pytest.fixture(autouse=True)
def with_room(monkeypatch):
    """The other tests keep nothing, so that each of their calls computes."""
    monkeypatch.setattr(kept, "MOST_KEPT_BYTES", 2**20)


def fresh(kind, architecture="llama"):
    model = tiny.wrap(copy.deepcopy(tiny.checkpoint(architecture)), kind)
    dh.extract(model, [1, 2, 3, 4, 5])
    return model


@pytest.fixture
def passes(monkeypatch):
    """Holds one item for each pass through the model."""
    made, entering = [], FastPath._entering
    monkeypatch.setattr(FastPath, "_entering", lambda *args: made.append(1) or entering(*args))
    return made


def both(model):
    return np.stack([dh.extract(model, SAMPLES, ablate=ablate).pdf for ablate in (None, MEAN)])


def computed_anew(call):
    kept._by_model.clear()
    return call()


@every_class
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_second_call_runs_neither_donors_nor_the_clean_prompts(architecture, kind, passes):
    model, others = fresh(kind, architecture), dh.Ablation([(0, 1), (2, 3)])
    first = both(model)
    passes.clear()
    np.testing.assert_array_equal(both(model), first)
    other_heads = dh.extract(model, SAMPLES[0], ablate=others).pdf
    assert len(passes) == 2
    np.testing.assert_array_equal(other_heads, computed_anew(lambda: dh.extract(model, SAMPLES[0], ablate=others).pdf))


def test_editing_a_result_does_not_edit_the_next():
    model = fresh(tiny.CLASSES[0])
    for _ in range(3):
        run = dh.extract(model, SAMPLES)
        np.testing.assert_allclose(run.pdf.sum("bin"), 1)
        run.pdf.values[:] = 0


def edit_weight(model):
    next(each for each in model.blocks[0].mlp.parameters() if each.ndim == 2).data.mul_(3)


def edit_buffers(model):
    for name, buffer in model.named_buffers():
        if name.endswith(("rotary_sin", "inv_freq")):
            buffer.mul_(0.5)


def edit_settings(model):
    model.cfg.eps = 1.0
    for module in model.modules():
        vars(module).update({name: 1.0 for name in ("eps", "variance_epsilon") if name in vars(module)})


@every_class
@pytest.mark.parametrize("edit", [edit_weight, edit_buffers, edit_settings, lambda model: model.double()])
def test_an_edited_model_never_meets_an_earlier_value(edit, kind):
    model = fresh(kind)
    before = both(model)
    edit(model)
    after = both(model)
    assert (after != before).any(axis=(1, 2, 3)).all()
    np.testing.assert_array_equal(after, computed_anew(lambda: both(model)))


@every_class
@pytest.mark.parametrize("through", ["hook", "global hook", "forward"])
def test_nothing_is_kept_or_used_under_the_users_own_code(through, kind):
    model, factor = fresh(kind), [1.0]
    mlp, clean = model.blocks[0].mlp, both(model)
    own = mlp.forward

    def scale(module, args, output):
        return factor[0] * output if module is mlp else None

    if through == "forward":
        vars(mlp)["forward"] = functools.wraps(own)(lambda x: factor[0] * own(x))
        remove = functools.partial(vars(mlp).pop, "forward")
    else:
        register = (
            mlp.register_forward_hook if through == "hook" else torch.nn.modules.module.register_module_forward_hook
        )
        remove = register(scale).remove
    try:
        found = [both(model) for factor[0] in (2.0, 3.0)]
    finally:
        remove()
    for one, other in [(found[0], clean), (found[0], found[1])]:
        assert (abs(one - other).max(axis=(1, 2, 3)) > 1e-4).all()
    np.testing.assert_array_equal(both(model), clean)


@pytest.mark.parametrize(
    "other",
    [
        {"ablate": dh.Ablation([(1, 2)], seed=1)},
        {"ablate": dh.Ablation([(1, 2)], "resample")},
        {"ablate": MEAN, "format": dh.Format(bos=False)},
        {"ablate": MEAN, "lengths": [1, 3]},
        {"format": dh.Format(bos=False)},
        {"lengths": [1, 5]},
    ],
)
def test_another_request_gets_its_own_answer(other):
    model = tiny.pair()[1]
    both(model)
    answer = dh.extract(model, SAMPLES, **other).pdf
    np.testing.assert_array_equal(answer, computed_anew(lambda: dh.extract(model, SAMPLES, **other).pdf))


def test_memory_is_bounded_and_goes_with_the_model(monkeypatch):
    monkeypatch.setattr(kept, "MOST_KEPT_BYTES", 30_000)
    model = fresh(tiny.CLASSES[0])
    for first in range(10):
        dh.extract(model, [first, 2, 3, 4, 5], ablate=MEAN if first % 2 else None)
    values = [weakref.ref(value) for value, _ in kept._by_model[model]._values.values()]
    assert 15_000 < sum(value().nbytes for value in values) <= 30_000
    del model
    gc.collect()
    assert not any(value() is not None for value in values)
