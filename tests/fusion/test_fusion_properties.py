"""Random exact spellings must all fuse, and no one-node change to them may survive fusion with another meaning."""

import random

import numpy as np
import onnx
import pytest
import torch
from composed_spellings import CHOICES, Composed
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from support.fusing import (
    assert_same_function,
    export_legacy,
    fused,
    normal,
    operator_counts,
    reasons,
    run_plain,
    site_counts,
)

SWAPS = {
    "Add": ["Sub", "Mul", "Max"],
    "Div": ["Mul"],
    "Exp": ["Sigmoid", "Softplus"],
    "LogSoftmax": ["Softmax"],
    "Mul": ["Add", "Div"],
    "ReduceLogSumExp": ["ReduceMax"],
    "ReduceMean": ["ReduceSum", "ReduceMax"],
    "ReduceSum": ["ReduceMean", "ReduceMax"],
    "Sigmoid": ["Tanh", "HardSigmoid"],
    "Softmax": ["LogSoftmax"],
    "Sqrt": ["Abs"],
    "Sub": ["Add"],
}


def random_spelling(seed, limit=None):
    rng = random.Random(seed)
    choices = {name: rng.choice(options) for name, options in CHOICES.items()}
    print(choices)  # which pytest shows if the test fails
    depth, tokens = rng.choice([1, 1, 2]), rng.choice([None, None, (1, 1), (4, 4), (2, 3)])
    x = torch.zeros(*tokens or (2, 3), choices["n"], choices["d"])
    model = export_legacy(Composed(depth, seed, limit, **choices), x, () if tokens else (0, 1))
    return model, depth, normal(*tokens or (4, 4), *x.shape[2:], seed=seed)


def mutate(original, rng):
    """Changes one node's operator, constant, axis or operand order, or puts one node after it."""
    model = onnx.load_from_string(original.SerializeToString())
    index, node = rng.choice([(i, node) for i, node in enumerate(model.graph.node) if node.op_type != "Shape"])
    if node.op_type == "Constant":
        array = numpy_helper.to_array(node.attribute[0].t)
        changes = [array * 2, array * 0, array + 0.1] if array.dtype.kind == "f" else [array + 1, array - 1]
        node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.asarray(rng.choice(changes), array.dtype)))
    elif node.op_type in ("Softmax", "LogSoftmax") and rng.random() < 0.5:
        node.attribute[0].i = rng.choice([0, 1, -1, -2])
    elif node.op_type == "Transpose":
        rng.shuffle(node.attribute[0].ints)
    elif node.op_type in ("Div", "Sub", "MatMul", "Concat") and rng.random() < 0.5:
        node.input.reverse()
    elif node.op_type in SWAPS and rng.random() < 0.6:
        node.op_type = rng.choice(SWAPS[node.op_type])
    else:
        op_type, constant = rng.choice([("Min", 0.6), ("Max", 0.1), ("Add", 0.01), ("Mul", 1.1), ("Mul", -1)])
        model.graph.initializer.append(numpy_helper.from_array(np.float32(constant), "mutation"))
        model.graph.node.insert(index + 1, helper.make_node(op_type, ["mutated", "mutation"], node.output[:1]))
        node.output[0] = "mutated"
    return model


def is_well_behaved(model, x):
    """Valid, finite, and so smooth that rounding cannot be mistaken for a wrong fusion."""
    try:
        onnx.checker.check_model(model, full_check=True)
        (y,), (nearby,) = (run_plain(model, {"x": x * scale}) for scale in (1, np.float32(1 + 1e-6)))
    except (
        onnx.shape_inference.InferenceError,
        ort_errors.Fail,
        ort_errors.InvalidArgument,
        ort_errors.RuntimeException,
    ):
        return False
    return y.size and np.isfinite(y).all() and np.abs(y - nearby).max() <= 1e-5 * np.abs(y).max()


def assert_fuses_whole(model, depth, x):
    result, findings = fused(model)
    assert (site_counts(result), reasons(findings)) == ((depth, depth), "")
    assert not {"Abs", "Einsum", "Exp", "ReduceSum", "Sigmoid", "Softmax", "Sqrt"} & set(operator_counts(result))
    for scale in (1, 1e-3):
        assert_same_function(model, result, {"x": x * np.float32(scale)})


def assert_gets_mhc_pre(model, depth, x):
    result, findings = fused(model)
    counts = operator_counts(result)
    assert (counts["MhcPre"], counts["MhcPost"], counts["Clip"]) == (depth, depth, depth), reasons(findings)
    assert not {"Abs", "Einsum", "Pow", "ReduceL2", "ReduceMean", "Sigmoid", "Sqrt"} & set(counts)
    for scale in (1, 1e-3, 1e3):
        assert_same_function(model, result, {"x": x * np.float32(scale)})


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 1.5], ids=["whole", "clamped"])
@pytest.mark.parametrize(("name", "option"), [(name, option) for name in CHOICES for option in CHOICES[name][1:]])
def test_each_choice_fuses(name, option, limit):
    """The random draws may miss a choice. Here each one is tried, with the first option of all the others."""
    module = Composed(limit=limit, **{name: option})
    print(module.choices)
    x = normal(2, 3, module.choices["n"], module.choices["d"])
    check = assert_gets_mhc_pre if limit else assert_fuses_whole
    check(export_legacy(module, torch.from_numpy(x)), 1, x)


@pytest.mark.parametrize("seed", range(24))
def test_exact_spellings_fuse_and_leave_nothing_behind(seed):
    assert_fuses_whole(*random_spelling(seed))


@pytest.mark.parametrize("seed", [50, 51, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(52, 70))])
def test_any_spelling_with_clamped_mixing_logits_gets_mhc_pre(seed):
    assert_gets_mhc_pre(*random_spelling(seed, limit=1.5))


@pytest.mark.parametrize(
    ("seed", "limit"),
    [
        *((seed, None) for seed in range(100, 105)),
        (105, 1.5),
        *(pytest.param(seed, 1.5, marks=pytest.mark.slow) for seed in range(106, 116)),
    ],
)
def test_mutations_keep_their_own_meaning(seed, limit):
    model, _, x = random_spelling(seed, limit)
    rng = random.Random(seed)
    mutants = (mutate(model, rng) for _ in range(200))
    usable = (mutant for mutant in mutants if is_well_behaved(mutant, x))
    for _ in range(10):
        mutant = next(usable)
        assert_same_function(mutant, fused(mutant)[0], {"x": x}, tolerance=1e-4)
