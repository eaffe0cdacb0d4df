"""The life of an `RRef`, from its confirmation until `shutdown`."""

import pytest

import simulators as sim
from simulators import errors, rpc

LINKS = sim.Topology.switch(2, latency="1 ms")


def test_a_reference_is_confirmed_once_its_owner_has_answered():
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        reference = rpc.remote(0, list)
        seen = [reference.confirmed_by_owner()]
        reference.to_here()
        seen.append(reference.confirmed_by_owner())
        rpc.shutdown()
        return seen

    assert sim.run(program, 2, topology=LINKS).results == [[True, True], [False, True]]


@pytest.mark.parametrize(
    "use",
    [
        lambda old: old.to_here(),
        lambda old: old.rpc_sync().upper(),
        lambda old: rpc.rpc_sync(0, repr, args=(old,)),
    ],
)
def test_a_reference_from_before_shutdown_is_not_taken_for_a_new_one(use):
    def program(rank):
        rpc.init_rpc(f"worker{rank}")
        old = rpc.remote(1 - rank, str, args=("old",))
        rpc.shutdown()
        rpc.init_rpc(f"worker{rank}")
        new = rpc.remote(1 - rank, str, args=("new",))
        with pytest.raises(errors.InvalidOperation, match=r"from before an rpc\.shutdown"):
            use(old)
        del old
        value = new.to_here()
        rpc.shutdown()
        return value

    assert sim.run(program, 2, topology=LINKS).results == ["new", "new"]
