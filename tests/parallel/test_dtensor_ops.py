"""Ops on DTensors give the values and the gradients of one device, from every placement."""

import itertools
import math
import random

import numpy as np
import pytest

import simulators as sim
from simulators import parallel
from simulators.nn import functional as F
from simulators.parallel import DTensor

from .dtensor_cases import CASES, block, options, values


def spread(whole, mesh, placements):
    local = sim.tensor(block(whole, mesh, placements))
    return DTensor.from_local(local, mesh, placements, shape=whole.shape)


def some(choices, most, seed):
    choices = list(choices)
    return choices if len(choices) <= most else random.Random(seed).sample(choices, most)


def compare_with_one_device(name, mesh_shape, most):
    function, *shapes = CASES[name]
    arrays = [values(shape, seed) for seed, shape in enumerate(shapes)]
    plain = [sim.tensor(array, requires_grad=True) for array in arrays]
    wanted = function(F, *plain)
    weights = values(wanted.shape, 9)
    wanted.backward(sim.tensor(weights))
    wanted = [x.numpy() for x in (wanted, *[x.grad for x in plain])]

    def on_mesh(shape):
        return list(itertools.product(options(parallel, len(shape)), repeat=len(mesh_shape)))

    chance = random.Random(name)
    trials = some(itertools.product(*map(on_mesh, shapes)), most, name)
    trials = [(trial, chance.choice(on_mesh(weights.shape))) for trial in trials]

    def program(rank):
        mesh = parallel.init_device_mesh("cpu", mesh_shape)
        for trial, of_gradient in trials:
            given = [
                spread(x, mesh, p).requires_grad_() for x, p in zip(arrays, trial, strict=True)
            ]
            y = function(F, *given)
            with sim.no_grad():
                untracked = function(F, *given)
            y.backward(spread(weights, mesh, of_gradient))
            got = [untracked, y, *[x.grad for x in given]]
            for x, right in zip(got, [wanted[0], *wanted], strict=True):
                assert x.to_local().shape == block(right, mesh, x.placements).shape
                whole = x.full_tensor().numpy()
                assert np.allclose(whole, right, 1e-5, 1e-6), (trial, of_gradient)

    assert not sim.run(program, math.prod(mesh_shape)).warnings


@pytest.mark.parametrize("name", CASES)
def test_an_op_agrees_with_one_device(name):
    compare_with_one_device(name, (3,), most=5)
    compare_with_one_device(name, (2, 2), most=1)


@pytest.mark.slow
@pytest.mark.parametrize("mesh_shape", [(1,), (2,), (3,), (5,), (8,), (2, 3), (2, 1, 2)])
@pytest.mark.parametrize("name", CASES)
def test_an_op_agrees_with_one_device_from_more_placements(name, mesh_shape):
    compare_with_one_device(name, mesh_shape, most=100 if mesh_shape == (3,) else 8)
