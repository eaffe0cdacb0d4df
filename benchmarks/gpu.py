"""The kernels beside plain CuPy, on a GPU: `python benchmarks/gpu.py [bandwidth loop adamw]`."""

import sys

import ml_dtypes
import numpy as np
from report import report

import simulators as sim
from simulators.collectives import gpu_jobs, on_gpu
from simulators.collectives.planner import CollectivePlanner
from simulators.errors import BackendUnavailable
from simulators.tensors import gpu
from simulators.tensors.kernels.adamw import adamw_step
from simulators.tensors.kernels.rounds import Rounds, addresses

MIB = 2**20
REPEATS, CALLS = 9, 5


def seconds(work):
    """The median time of one call, on the GPU's own clock, after one that compiles."""
    cuda, times = gpu.cupy().cuda, []
    work()
    for _ in range(REPEATS):
        start, end = cuda.Event(), cuda.Event()
        start.record()
        for _ in range(CALLS):
            work()
        end.record()
        end.synchronize()
        times.append(cuda.get_elapsed_time(start, end) / 1e3 / CALLS)
    return np.median(times)


def noise(numel, dtype="float32"):
    """Zeros would run faster than real data."""
    return gpu.cupy().asarray(np.random.default_rng().random(numel, "float32").astype(dtype))


def ring(ranks, numel, itemsize):
    planner = CollectivePlanner(sim.Topology.switch(ranks), range(ranks))
    return planner.schedule("all_reduce", "ring", 0, numel, itemsize)


def require_close(ours, theirs, rtol):
    """A fast kernel that is wrong has no speed."""
    np.testing.assert_allclose(ours.get().astype(float), theirs.get().astype(float), rtol, rtol)


def bandwidth(ranks=8, nbytes=256 * MIB):
    """One reducing round of a ring. Bytes read and bytes written both count, for the copy too."""
    cupy = gpu.cupy()
    source = noise(ranks * nbytes // 8)
    target = cupy.empty_like(source)
    copy = 2 * source.nbytes / seconds(lambda: cupy.copyto(target, source))
    for dtype in map(np.dtype, ["float32", "float16", ml_dtypes.bfloat16]):
        speed = round_speed(ranks, nbytes // dtype.itemsize, dtype)
        work = f"a round of {dtype}: {speed / 1e9:,.0f} GB/s, a copy {copy / 1e9:,.0f} GB/s"
        report(work, 100 * speed / copy, "% of a copy", at_least=80)


def round_speed(ranks, numel, dtype):
    cupy, schedule = gpu.cupy(), ring(ranks, numel, dtype.itemsize)
    jobs = gpu_jobs.reducing(schedule.plan, schedule.payload)[0]
    inputs = [noise(numel, dtype) for _ in range(ranks)]
    scratch, overflow = cupy.empty((2 * ranks, numel), dtype), cupy.zeros((), "int32")
    rounds, rows = Rounds([jobs]), addresses(inputs, scratch)
    time = seconds(lambda: rounds.apply(rows, dtype, "SUM", overflow))

    arrays = [*inputs, *scratch]
    total, a, b = (arrays[row][at : at + jobs.lengths[0]] for row, at in jobs.places[:3].tolist())
    require_close(total, a + b, rtol=0)
    return jobs.lengths @ (jobs.sources + 1) * dtype.itemsize / time


def loop(ranks=64, nbytes=MIB):
    """A whole ring all-reduce, beside one CuPy call for each transfer on views made beforehand."""
    cupy, schedule = gpu.cupy(), ring(ranks, nbytes // 4, 4)
    inputs = [noise(nbytes // 4) for _ in range(ranks)]
    rows, transfers = [x.copy() for x in inputs], []
    for step in schedule.plan.unrolled():
        for i, start, stop in np.transpose(schedule.payload.pieces(step)).tolist():
            ends = (rows[rank][start:stop] for rank in (step.dst[i], step.src[i]))
            transfers.append((bool(step.reduce[i]), *ends))

    def plain():
        for reduce, target, source in transfers:
            cupy.add(target, source, out=target) if reduce else cupy.copyto(target, source)

    def fused():
        return on_gpu.outputs(schedule, inputs, "SUM", lambda: sys.exit("The sum overflowed."))

    plain()
    require_close(fused()[-1], rows[-1], rtol=0)
    ours, peer = seconds(fused), seconds(plain)
    work = f"ring all-reduce, {ranks} ranks: {ours * 1e3:.3g} ms, a CuPy loop {peer * 1e3:.3g} ms"
    report(work, peer / ours, "times faster", at_least=3)


def adamw(numel=64 * MIB):
    cupy, lr, beta1, beta2, eps, decay, step = gpu.cupy(), 1e-3, 0.9, 0.999, 1e-8, 0.01, 10
    arrays = [noise(numel) for _ in range(4)]
    copies = [x.copy() for x in arrays]

    def plain():
        param, grad, mean, square = copies
        param *= 1 - lr * decay
        mean += (1 - beta1) * (grad - mean)
        square *= beta2
        square += (1 - beta2) * grad * grad
        denominator = cupy.sqrt(square / (1 - beta2**step)) + eps
        param -= lr / (1 - beta1**step) * mean / denominator

    def fused():
        betas = (beta1, beta2)
        adamw_step(cupy, *arrays, step=step, lr=lr, betas=betas, eps=eps, weight_decay=decay)

    ours, peer = seconds(fused), seconds(plain)
    require_close(arrays[0][:MIB], copies[0][:MIB], rtol=1e-4)
    work = f"AdamW, {numel:,} weights: {ours * 1e3:.3g} ms, plain CuPy {peer * 1e3:.3g} ms"
    report(work, peer / ours, "times faster", at_least=3)


if __name__ == "__main__":
    try:
        print(gpu.cupy().cuda.runtime.getDeviceProperties(0)["name"].decode())
    except BackendUnavailable as error:
        sys.exit(str(error))
    parts = {"bandwidth": bandwidth, "loop": loop, "adamw": adamw}
    for name in sys.argv[1:] or parts:
        parts[name]()
