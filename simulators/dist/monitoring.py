"""A barrier that says who did not come."""

from simulators import phrases, units
from simulators.calls import MONITORED
from simulators.dist.caller import Caller, ProcessGroup
from simulators.dist.collective import start
from simulators.errors import Timeout


def monitored_barrier(
    group: ProcessGroup | None = None,
    timeout: units.Duration | None = None,
    wait_all_ranks: bool = False,
) -> None:
    """Wait for every member as `barrier` does, and name those that do not arrive in time.

    The group's first rank keeps the time, from its own arrival. The others wait for as long as the
    group's timeout allows. A failure aborts the group, and all who have arrived get the error.

    Args:
        timeout: How long the first rank waits. The default is the group's timeout.
        wait_all_ranks: Whether to name every rank that is missing, and not only the first.

    Raises:
        Timeout: With the missing ranks in `ranks`. If they can never come, it is a `Deadlock`,
            and is raised at once.

    Example:
        >>> def program(rank):
        ...     sim.compute(f"{rank} min")
        ...     dist.monitored_barrier(timeout="90 s", wait_all_ranks=True)
        >>> sim.run(program, 4, check=False).error.ranks
        (2, 3)
    """
    me = Caller("monitored_barrier", group)
    limit = 0 if timeout is None else units.seconds(timeout, "timeout")
    if limit and me.position == 0:
        me.timeout = limit
    try:
        start(me, "barrier", (), (), False, "auto", MONITORED)
    except Timeout as error:
        if error.ranks:
            error.ranks = error.ranks if wait_all_ranks else error.ranks[:1]
            missing = phrases.ranks(error.ranks).capitalize()
            error.message = f"{missing} failed to pass the monitored barrier. {error.message}"
            error.args = (error.message,)
        raise
