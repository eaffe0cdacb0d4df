"""Every op, from the table in cases.txt, against PyTorch and against finite differences."""

import ast
import gc
import inspect
import itertools
import re
from pathlib import Path

import numpy as np
import oracle
import pytest
from oracle import normal

import simulators as sim
from simulators.errors import SimulatorError

HERE = Path(__file__).parent
LINES = (HERE / "cases.txt").read_text("utf-8").splitlines()
CASES = [line for line in LINES if line and not line.startswith("#")]
INPUTS = {
    "a": normal(3, 4),
    "b": normal(3, 4, seed=1),
    "pos": abs(normal(3, 4, seed=2)) + 0.5,
    "row": normal(4),
    "col": normal(3, 1),
    "cube": normal(2, 3, 4),
    "s": np.array(0.7),
    "none": np.zeros((0, 4)),
    "zeros": np.zeros((3, 4)),
    "ties": np.array([[1.0, 3, 3, 2], [1, 1, 2, 2], [2, 3, 1, 3]]),
    "odd": np.array([1.5, np.nan, np.inf, -np.inf, 0, -2]),
    "n": np.array([[3, -1, 0, 7], [-5, 2, 1, 1], [4, 0, -3, 6]]),
    "k": np.array([[1, 3, 3, 2], [2, 1, 2, 3], [3, 3, 1, 1]]),
    "i": np.array([0, 2, 1, 2]),
    "order": np.array([[2, 0, 3, 1], [0, 1, 2, 3], [3, 2, 0, 1]]),
    "mask": np.array([[1, 0, 1, 0], [0, 0, 1, 1], [1, 1, 0, 0]], bool),
}
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS]


def compiled(case, inputs=INPUTS):
    """The case as a function of the library and of the inputs that it names, and those inputs."""
    *steps, result = case.partition("  #")[0].split("; ")
    used = {node.id for node in ast.walk(ast.parse(case)) if isinstance(node, ast.Name)}
    names, scope = sorted(used & inputs.keys()), {}
    exec(f"def case(T, {', '.join(names)}): {'; '.join([*steps, f'return ({result})'])}", scope)
    return scope["case"], [inputs[name] for name in names]


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")  # PyTorch's
@pytest.mark.parametrize("reference", oracle.REFERENCES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:60])
def test_case(case, device, reference):
    smooth, meta = "# kink" not in case, "# values" not in case
    oracle.hold(*compiled(case), device, reference, smooth=smooth, meta=meta)


def costs(rank):
    """Each case's simulated time, its peak of memory, and what it leaves allocated."""
    found = {}
    for case in [case for case in CASES if "# values" not in case]:
        start = sim.now()
        sim.cuda.reset_peak_memory_stats()
        oracle.forward_and_backward(*compiled(case), sim.device().type)
        memory = sim.cuda.max_memory_allocated(), sim.cuda.memory_allocated()
        found[case] = (round((sim.now() - start) * 1e15), *memory)
    return found


def test_each_case_costs_the_same_with_no_values_and_frees_its_memory(device):
    gc.disable()  # a tensor in a cycle must show
    try:
        [real], [meta] = (sim.run(costs, 1, device=place).results for place in (device, "meta"))
    finally:
        gc.enable()
    assert real == meta
    assert {left for _, _, left in real.values()} == {0}
    assert all(time > 0 for case, (time, _, _) in real.items() if "@" in case)


def test_every_op_has_a_case_or_a_test():
    def is_op(value):
        return inspect.isfunction(value) and value.__module__.startswith("simulators.tensors.ops")

    ops = {name for name in sim.__all__ if is_op(getattr(sim, name))}
    ops |= {name for name in dir(sim.zeros(1)) if not name.startswith("_")}
    # What has no gradient and no twin in PyTorch, such as a random draw, has a test of its own.
    ops -= {"quantize_int8", "dequantize_int8"}  # in tests/gpu, with their kernels
    ops -= {"set_float32_matmul_precision"}  # in tests/op_costs, as it changes only times
    others = [HERE / "test_random.py", HERE / "test_conversion.py", *HERE.glob("../autograd/*.py")]
    others += HERE.glob("../sparse/*.py")
    text = "\n".join([*CASES, *[path.read_text("utf-8") for path in others]])
    assert len(ops) > 200
    assert ops - set(re.findall(r"\.(\w+)", text)) == set()


def of_dtype(name, seed, shape=(3, 4)):
    """Small whole numbers, which every dtype holds exactly, and never 0 but in bools."""
    numbers = np.random.default_rng(seed).integers(1, 5, shape)
    return np.array(numbers % 2 if name == "bool" else numbers).astype(name)


def hold_if_torch_can(case, device, **inputs):
    """Where PyTorch refuses the dtypes, so may we, but only with an error of our own."""
    torch = pytest.importorskip("torch")
    function, arrays = compiled(case, inputs)
    try:
        function(torch, *map(oracle.to_torch, arrays))
    except (RuntimeError, TypeError):
        try:
            function(sim, *[sim.tensor(array, device=device) for array in arrays])
        except SimulatorError:
            return
    else:
        try:
            oracle.hold(function, arrays, device, "torch")
        except Exception as error:
            error.add_note(f"{case} with {[(x.dtype.name, x.shape) for x in arrays]}")
            raise


MIXING = ["x + y", "x - y", "x * y", "x / (y + 1)", "x < y", "x & y", "T.where(x > 2, x, y)"]


@pytest.mark.parametrize("first", DTYPES)
def test_promotion(first, device):
    for second, shape in itertools.product(DTYPES, [(3, 4), ()]):
        for case in [*MIXING, "T.cat([x, y])", "x.clone().mul_(y)", "x.clone().copy_(y)"]:
            hold_if_torch_can(case, device, x=of_dtype(first, 0), y=of_dtype(second, 1, shape))


EACH_DTYPE = """
x + 1; x + 0.5; x * True; 3 - x; x / 2; x**2; x**0.5; 2**x; x % 3; x == 1; x > 1.5; x[0, 0] * 0.5
-x; abs(x); x.sign(); x.relu(); x.floor(); x.exp(); x.sqrt(); x.sigmoid(); ~x
x.clamp(2, 3); x.clamp(min=1.5); T.maximum(x, x.flip(0)); x.masked_fill(x > 2, 1); x.isnan()
x.sum(); x.sum(0); x.mean(1); x.prod(0); x.var(0); x.norm(); x.amax(1); x.max(1); x.argmin(0)
x.cumsum(1); x.logsumexp(1); x.softmax(1); x.any(0).bool(); x.sort(stable=True); x.nonzero()
x @ x.T; (x + 0)[:0].T @ (x + 0)[:0]; x[:0].sum(0); x.tril()
x.T.reshape(-1); x[[0, 0, 2]]; x[x > 2]
x.clone().add_(1); x.clone().add_(0.5); x.clone().div_(2); x.clone().fill_(2.5); x.clone().exp_()
T.stack([x, x]); T.ones_like(x); T.full_like(x, 3); T.isclose(x, x); T.where(x > 2, x, 0.5)
"""


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(dtype, device):
    for case in re.split(r"; |\n", EACH_DTYPE.strip()):
        hold_if_torch_can(case, device, x=of_dtype(dtype, 0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_summed_in_float32(dtype, device):
    x = sim.ones(4096, dtype=dtype, device=device)
    assert x.sum().item() == (x @ x).item() == x.cumsum(0)[-1].item() == 4096


@pytest.mark.parametrize("reference", oracle.REFERENCES)
def test_the_helper_catches_a_wrong_gradient(reference):
    def wrong(T, x):
        return x * (x.detach() if T is sim else x)

    with pytest.raises(AssertionError, match="gradient"):
        oracle.hold(wrong, [normal(3)], "cpu", reference)


def test_the_helper_catches_a_rule_that_captures_a_tensor():
    def capturing(_, x):
        return sim.tensors.graph.track("twice", x.detach() * 2, (x, lambda g: g * 2 + 0 * x))

    with pytest.raises(AssertionError, match="captures"):
        oracle.hold(capturing, [normal(3)], "cpu", "differences")


def test_assignment_may_overlap_its_source(device):
    x = sim.arange(4, device=device)
    x[1:] = x[:-1]
    assert x.tolist() == [0, 0, 1, 2]
    x[[3, 2, 1, 0]] = x
    assert x.tolist() == [2, 1, 0, 0]
