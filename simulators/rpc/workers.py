"""The ranks that take part in RPC, by name and by number."""

from collections.abc import Iterable
from dataclasses import dataclass

from simulators import phrases, units
from simulators.dist.caller import Caller
from simulators.errors import InvalidRank, RankError


@dataclass(frozen=True)
class WorkerInfo:
    """A rank as RPC knows it, by the `name` that it gave to `init_rpc` and by its rank, `id`."""

    name: str
    id: int

    def __str__(self) -> str:
        return f"{self.name!r} (rank {self.id})"


Destination = str | int | WorkerInfo


class WorkerDirectory:
    """Finds a worker by its name or its rank."""

    def __init__(self, me: Caller, names: Iterable[str]) -> None:
        self._by_rank = dict(zip(me.members, names, strict=True))
        self._by_name = {name: rank for rank, name in self._by_rank.items()}
        if len(self._by_name) < len(self._by_rank):
            alike = phrases.grouped((name, rank) for rank, name in self._by_rank.items())
            name, ranks = max(alike.items(), key=lambda item: len(item[1]))
            raise RankError(
                f"{me}: {phrases.ranks(ranks)} have the same name, {name!r}. Give each its own, "
                'such as f"worker{rank}".'
            )

    def find(self, me: Caller, to: Destination) -> WorkerInfo:
        """Return the worker that `me` means by `to`."""
        if isinstance(to, str) and to not in self._by_name:
            choices = phrases.choices(to, list(self._by_name)[:1000])
            message = f"{me} names the worker {to!r}, but there is none. {choices}"
            raise InvalidRank(-1, len(self._by_rank), message=message)
        if isinstance(to, WorkerInfo | str):
            to = to.id if isinstance(to, WorkerInfo) else self._by_name[to]
        if (rank := units.whole(to, "A worker that is not given by its name")) not in self._by_rank:
            message = f"{me} names rank {rank}, but the workers are {phrases.ranks(self._by_rank)}."
            raise InvalidRank(rank, len(self._by_rank), message=message)
        return WorkerInfo(self._by_rank[rank], rank)
