"""`sim.run`: check the arguments, start the ranks, and hand back what happened."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from simulators import context, phrases, units
from simulators.backends import simulated, transports
from simulators.backends.launch_request import Launch
from simulators.engine.fold import fold_for
from simulators.errors import InProcessError, InvalidWorldSize
from simulators.faults.base import Fault, RunInfo
from simulators.faults.injection import inject
from simulators.network.recipes import check_ranks
from simulators.network.topology import Topology, preset_for, with_process_per_gpu
from simulators.runtime.settings import RunSettings
from simulators.tensors import devices
from simulators.trace.run import Run
from simulators.warnings.log import emit

MAX_HOSTS = 256
OP_COSTS = "roofline", "measured"


def run(
    program: Callable[..., Any],
    world_size: int,
    *,
    args: Sequence[Any] = (),
    topology: Topology | None = None,
    backend: str = "simulated",
    client: Any = None,
    hosts: int | None = None,
    device: str = "cpu",
    op_costs: str = "roofline",
    fold: Sequence[int] | None = None,
    faults: Sequence[Fault] = (),
    checksums: bool = False,
    seed: int = 0,
    timeout: units.Duration | None = 600,
    wall_timeout: units.Duration | None = None,
    check: bool = True,
    echo: bool = True,
) -> Run:
    """Call `program(rank, *args)` on each of `world_size` simulated ranks, and return the `Run`.

    The numbers are real and the time is modelled. The same program and seed give the same run.
    Ranks behave like processes: each has its own copy of the variables that the program uses, and
    finds `RANK`, `LOCAL_RANK`, `WORLD_SIZE` and `LOCAL_WORLD_SIZE` in `os.environ`. So get results
    out with `return` or `sim.record`.

    Args:
        program: An ordinary function, whose first argument is the rank's number.
        world_size: How many ranks there are, from 1 to 65,536.
        args: Further arguments for the program. Each rank gets its own copy.
        topology: The network. The default is as many DGX A100 nodes as the ranks need.
        backend: Where the ranks live. `sim.list_backends()` has the choices.
        client: For "dask", the cluster. Without one, it starts and closes its own.
        hosts: For "tcp" and "dask", how many processes to spread the ranks over.
        device: Where tensors keep their values: "cpu", "cuda", or "meta" for shapes alone.
        op_costs: How tensor ops are timed. "roofline" gives them the data sheet's peak speed,
            which is easy to work out by hand. "measured" follows real kernels and their launches,
            and is the one to plan with.
        fold: On "meta", the shape of the program's mesh, such as `(stages, dp, tp)` or `(1, dp)`.
            Ranks that differ only in the later axes must do the same work, and only one of them is
            simulated. The others still load the links.
        faults: What goes wrong, from `simulators.faults`.
        checksums: Catch payloads that change on their way, with `ChecksumMismatch`.
        seed: Gives each rank its own stream from `sim.randn`, `numpy.random` and `random`.
        timeout: How long one call may wait, in simulated time. None is no limit.
        wall_timeout: How long the whole run may take, in real time. It stops a rank that spins,
            and names its line.
        check: Raise the root cause of a failure. Otherwise it is in `run.error`.
        echo: Show what ranks print, line by line. It is kept in `run.output` either way.

    Raises:
        Exception: The earliest exception that a rank does not catch. A `SimulatorError`, such as
            `Deadlock`, has the failed run as its attribute `run`.
        KeyboardInterrupt: After Ctrl-C. On the "simulated" backend it has the run so far as `run`.

    Example:
        >>> def program(rank):
        ...     x = np.array([rank])
        ...     dist.all_reduce(x)
        ...     return int(x[0])
        >>> sim.run(program, 4).results
        [6, 6, 6, 6]
    """
    _check_placement(backend, hosts, client)
    launch = prepare(
        program, world_size, args=args, topology=topology, backend=backend, device=device,
        op_costs=op_costs, faults=faults, checksums=checksums, seed=seed, timeout=timeout,
        wall_timeout=wall_timeout, echo=echo,
    )  # fmt: skip
    if fold is not None:
        launch = _folded(launch, fold)
    execute = simulated.run if backend == "simulated" else transports.transport(backend)
    result = execute(replace(launch, hosts=hosts, client=client))
    try:
        emit(result.warnings, stacklevel=2)
    finally:  # a warning that a filter has made an error must not hide the real one
        if (error := error_to_raise(result, check)) is not None:
            raise error
    return result


def prepare(
    program: Callable[..., Any],
    world_size: int,
    *,
    backend: str,
    args: Sequence[Any] = (),
    topology: Topology | None = None,
    device: str = "cpu",
    op_costs: str = "roofline",
    faults: Sequence[Fault] = (),
    checksums: bool = False,
    seed: int = 0,
    timeout: units.Duration | None = 600,
    wall_timeout: units.Duration | None = None,
    echo: bool = True,
) -> Launch:
    """Check the arguments of `run`, and gather them for a backend."""
    _check_program(program, args)
    world_size, seed = check_ranks(world_size, "A run"), units.whole(seed, "seed")
    topology = _checked_topology(topology, world_size)
    if not isinstance(op_costs, str) or op_costs not in OP_COSTS:
        raise ValueError(
            f"There is no op_costs={op_costs!r}. {phrases.choices(op_costs, OP_COSTS)}"
        )
    if op_costs == "measured":
        topology = with_process_per_gpu(topology)
    settings = RunSettings(
        world_size=world_size,
        gpus_per_node=topology.gpus_per_node,
        backend=backend,
        timeout=_limit(timeout, "timeout"),
        wall_timeout=_limit(wall_timeout, "wall_timeout"),
        echo=bool(echo),
        seed=seed,
        gpu=topology.gpu,
        device=_checked_device(device),
        injections=inject(faults, RunInfo(world_size, topology, seed)),
        checksums=bool(checksums),
        op_costs=op_costs,
        probing=context.probing.get(),
        has_storage=topology.storage is not None,
    )
    return Launch(program, args, settings, topology)


def error_to_raise(result: Run, check: bool) -> BaseException | None:
    """Return what the caller of a run is to get in place of the `Run`."""
    if isinstance(result.error, KeyboardInterrupt):  # whatever `check` says, so that loops stop too
        vars(result.error)["run"] = result
        return result.error
    return result.error if check else None


def _folded(launch: Launch, shape: Sequence[int]) -> Launch:
    settings = launch.settings
    if settings.device.kind != "meta" or settings.backend != "simulated":
        raise ValueError(
            "fold= simulates one rank in place of many, so it needs device='meta' and the "
            f"'simulated' backend, not {settings.device.kind!r} and {settings.backend!r}."
        )
    fold = fold_for(shape, settings.world_size, settings.injections)
    return replace(launch, fold=fold, settings=replace(settings, is_folded=True))


def _check_program(program: Any, args: Any) -> None:
    if context.running.get() is not None:
        raise InProcessError(
            "sim.run was called inside a rank. Call it once, outside the program. To split the "
            "ranks, use dist.new_group."
        )
    if not callable(program):
        raise TypeError(
            f"sim.run takes the function itself, but got {type(program).__name__}. Write "
            "sim.run(program, 4), not sim.run(program(0), 4); pass arguments as args=(...)."
        )
    name = getattr(program, "__name__", "program").replace("<lambda>", "program")
    if inspect.iscoroutinefunction(program) or inspect.isgeneratorfunction(program):
        raise TypeError(f"{name} must be an ordinary function, without `async` or `yield`.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple, not {type(args).__name__}. For one, write args=(x,)."
        )
    try:
        inspect.signature(program, follow_wrapped=False).bind(0, *args)
    except TypeError as error:
        raise TypeError(
            f"Each rank calls {name}(rank, *args), here with {phrases.counted(len(args), 'value')} "
            f"in args, which does not fit: {error}. Define it as def {name}(rank, ...)."
        ) from None
    except ValueError:  # a built-in with no signature
        pass


def _checked_topology(topology: Any, world_size: int) -> Topology:
    if topology is None:
        return preset_for("dgx-a100", world_size)
    if not isinstance(topology, Topology):
        preset = topology if isinstance(topology, str) else "dgx-a100"
        raise TypeError(
            f"topology must be a sim.Topology, such as sim.Topology.preset({preset!r}), "
            f"not {type(topology).__name__}."
        )
    if world_size > topology.world_size:
        raise InvalidWorldSize(
            world_size,
            message=f"{world_size:,} ranks do not fit on {topology!r}. Use fewer ranks or a larger "
            "topology; presets take nodes=.",
        )
    return topology


def _checked_device(device: str) -> devices.Device:
    found = devices.device(device)
    if found.ledger:
        raise ValueError(
            f"sim.run takes the device 'cpu', 'cuda' or 'meta', not {found!r}, since each rank has "
            "a GPU of its own. To set its size: sim.Topology.switch(n, gpu=sim.GPU(memory=...))."
        )
    return found


def _check_placement(backend: str, hosts: Any, client: Any) -> None:
    transports.check(backend)
    if client is not None and backend != "dask":
        raise ValueError(f"client= has no use with backend={backend!r}. Add backend='dask'.")
    if hosts is not None and backend not in ("tcp", "dask"):
        raise ValueError(f"hosts= is for backend='tcp' and 'dask', not {backend!r}.")
    if hosts is not None and not 1 <= units.whole(hosts, "hosts") <= MAX_HOSTS:
        raise ValueError(f"hosts must be from 1 to {MAX_HOSTS}, not {hosts}.")


def _limit(duration: units.Duration | None, what: str) -> float:
    seconds = math.inf if duration is None else units.seconds(duration, what)
    if seconds == 0:
        raise ValueError(f"{what} must be positive, or None for no limit.")
    return seconds
