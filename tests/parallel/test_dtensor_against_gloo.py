"""The lab's DTensor holds the blocks, and gives the values and gradients, of PyTorch's on gloo."""

import os
import pickle
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import simulators as sim
from simulators import parallel
from simulators.nn import functional as F

from . import dtensor_on_gloo

RANKS = 4
SAME_GRADIENT_PLACEMENTS = {"mm", "add", "where", "scaled", "tanh", "softmax", "T", "permute"}


def on_gloo(folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        ranks = []
        for rank in range(RANKS):
            command = [sys.executable, dtensor_on_gloo.__file__, folder, str(rank), str(RANKS)]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(timeout=400) for rank in ranks] == [0] * RANKS
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(RANKS)]


def simulated(rank):
    return dtensor_on_gloo.outcomes(sim, parallel, parallel.init_device_mesh, F)


@pytest.mark.slow
def test_blocks_values_placements_and_gradients_are_those_of_pytorch(tmp_path):
    pytest.importorskip("torch")
    for theirs, ours in zip(on_gloo(tmp_path), sim.run(simulated, RANKS).results, strict=True):
        assert len(theirs) > 0.95 * len(ours)
        for key, wanted in theirs.items():
            if key[0] in ("distribute", "redistribute"):
                np.testing.assert_allclose(ours[key], wanted, err_msg=str(key), strict=True)
                continue
            name, _, even = key
            for place, (got, right) in enumerate(zip(ours[key], wanted, strict=True)):
                np.testing.assert_allclose(got[1], right[1], 1e-5, 1e-6, err_msg=str(key))
                if even and (place == 0 or name in SAME_GRADIENT_PLACEMENTS):
                    assert got[0] == right[0], (key, place)
