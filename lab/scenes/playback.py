"""All that the browser needs to replay a run's traffic by itself, within a budget."""

from typing import Any

import numpy as np

from lab.scenes.chunks import ChunkGrid
from lab.scenes.network import Drawing
from lab.scenes.schema.traffic import (
    ChunkMove,
    GridScene,
    LinkLoads,
    Playback,
    PlaybackRound,
    PlaybackSpec,
    PlaybackTransfer,
)
from simulators import phrases
from simulators.arrays import Array
from simulators.collectives import Round
from simulators.collectives.plan import COLUMNS
from simulators.network.damage import without
from simulators.network.fabrics import Fabric
from simulators.network.load import load_of
from simulators.trace.record import MESSAGE, CallRow, Record, Transfer, TransferSpec
from simulators.trace.traffic import Traffic
from simulators.units import show_size

MOST_TRANSFERS, MOST_MOVES = 6_000, 192
# Budgets in numbers sent. Each round also pays a fee, which stands for the time to work it out.
ROUND_BUDGET, ROUND_FEE, GRID_BUDGET, GRID_FEE = 400_000, 250, 150_000, 25


def playback(
    record: Record, drawing: Drawing, window: tuple[float, float], focus: int | None
) -> Playback:
    """Build the replay of the transfers in `window`, around transfer `focus` if there are many."""
    inside = [
        number
        for number, transfer in enumerate(record.transfers)
        if transfer.end >= window[0] and transfer.start <= window[1]
    ]
    first = max(0, inside.index(focus) - MOST_TRANSFERS // 2) if focus in inside else 0
    chosen = inside[first : first + MOST_TRANSFERS]
    left_out = [
        [record.transfers[number] for number in part]
        for part in (inside[:first], inside[first + MOST_TRANSFERS :])
    ]
    calls: dict[int | None, CallRow] = {}
    for row in record.calls:
        if row.transfer not in calls or row.op.lower().endswith(("send", "send_object_list")):
            calls[row.transfer] = row

    builder = _PlaybackBuilder(drawing, window[0])
    order = sorted(chosen, key=lambda number: number != focus)  # the budget goes to it first
    rows = {n: builder.transfer(n, record.transfers[n], calls.get(n)) for n in order}
    notes = []
    if len(chosen) < len(inside):
        notes.append(f"{len(chosen):,} of {len(inside):,} transfers are replayed.")
    if builder.round_budget <= 0:
        notes.append("There are too many rounds to animate them all.")
    return {
        "transfers": sorted(rows.values(), key=lambda row: (row["start"], row["id"])),
        "gaps": [
            (min(t.start for t in part), max(t.end for t in part)) for part in left_out if part
        ],
        "specs": builder.specs,
        "grids": builder.grids,
        "note": " ".join([*notes, "Pass window=(start, end) to see another part."])
        if notes
        else "",
    }


class _PlaybackBuilder:
    """Describes transfers one by one, in less detail once its budgets are spent.

    Transfers with the same plan, ranks and size share a spec, which is built and paid for only
    once. The budgets count the numbers that go to the browser.
    """

    def __init__(self, drawing: Drawing, since: float) -> None:
        self._drawing, self._since = drawing, since
        self.specs: list[PlaybackSpec] = []
        self.grids: list[GridScene] = []
        self.round_budget, self._grid_budget = ROUND_BUDGET, GRID_BUDGET
        self._grid_of: dict[object, int] = {}
        self._known: dict[TransferSpec, tuple[int, ChunkGrid | None]] = {}

    def transfer(self, number: int, transfer: Transfer, call: CallRow | None) -> PlaybackTransfer:
        """Describe one transfer, and add its spec if that is new."""
        spec = transfer.spec
        if spec not in self._known:
            self._add(transfer)
        index, grid = self._known[spec]
        row: PlaybackTransfer = {
            "id": number,
            "spec": index,
            "start": transfer.start,
            "end": transfer.end,
            "op": call.op if call else spec.plan.collective,
        }
        if call:
            row["line"] = call.line
        if transfer.marks and self.round_budget > -ROUND_BUDGET / 2:
            row["marks"] = [transfer.marks[i] for i in _spread_out(range(len(transfer.marks)), 256)]
            self.round_budget -= 10 * len(row["marks"])
        if grid and transfer.sample and self._grid_budget > 0:
            row["numbers"] = grid.numbers(transfer.sample)
            self._grid_budget -= sum(GRID_FEE + 3 * len(changes) for changes in row["numbers"])
        return row

    def _add(self, transfer: Transfer) -> None:
        spec = transfer.spec
        plan, members, payload = spec.plan, spec.members, spec.payload
        buffers = plan.kind.buffers(len(members))
        size = show_size(payload.numel * payload.itemsize / buffers)
        who = f"{members[0]} → {members[1]}" if _is_message(spec) else ""
        others = 0 if spec.siblings is None else len(spec.siblings) - 1
        alike = f", and {others:,} more like it" if others else ""
        grid = ChunkGrid(spec) if payload.numel else None
        grid_index = self._grid(spec, grid) if grid else None
        self._known[spec] = len(self.specs), None if grid_index is None else grid
        pipelined = self._is_pipelined(spec)
        self.specs.append(
            {
                "what": f"{who or f'({plan.name}) on {phrases.ranks(members)}'}, {size}{alike}",
                "ranks": list(members) if len(members) <= 64 else [],
                "message": bool(who),
                "empty": not payload.numel,
                "grid": grid_index,
                "load": self._mean_load(transfer) if pipelined else None,
                "rounds": self._rounds(transfer, pipelined),
            }
        )

    def _is_pipelined(self, spec: TransferSpec) -> bool:
        library, plan = self._drawing.topology.library, spec.plan
        return bool(library and library.kernel(plan.collective, plan.name))

    def _mean_load(self, transfer: Transfer) -> LinkLoads | None:
        """Return the links' loads over a whole call, for a pipelined call whose rounds overlap."""
        if self.round_budget <= 0:
            return None
        drawing, spec = self._drawing, transfer.spec
        links, carried = Traffic([transfer], drawing.topology).by_link()
        seconds = np.dot(spec.durations, spec.repeats)
        load = drawing.loads(links, carried / drawing.graph.bandwidth[links >> 1] / (seconds or 1))
        self.round_budget -= ROUND_FEE + len(links) // 4 + _size_of(load)
        return load

    def _grid(self, spec: TransferSpec, grid: ChunkGrid) -> int | None:
        """Return the index of a spec's grid, or None if the budget has no room for it.

        Symbols do not depend on the buffer's size, so most calls can share a grid.
        """
        key = (spec.plan, tuple(spec.members), tuple(grid.columns))
        if key not in self._grid_of and GRID_FEE * spec.plan.round_count < self._grid_budget:
            self._grid_of[key] = len(self.grids)
            self.grids.append(scene := grid.scene())
            changes = sum(GRID_FEE + len(step) for step in scene["history"])
            self._grid_budget -= 500 + changes + 12 * len(scene["symbols"])
        return self._grid_of.get(key)

    def _rounds(self, transfer: Transfer, pipelined: bool) -> list[PlaybackRound]:
        """Describe a transfer's rounds. Those from the window's start on get their moves first."""
        spec = transfer.spec
        groups = spec.endpoints(self._drawing.topology)
        timing = zip(spec.durations, spec.repeats, strict=True)
        rounds: list[PlaybackRound] = [
            {"duration": duration, "repeat": repeat} for duration, repeat in timing
        ]
        over = 0
        if transfer.start < self._since:
            over = int((transfer.round_times()[np.cumsum(spec.repeats)] <= self._since).sum())
        for index in (*range(over, len(rounds)), *range(over)):
            if self.round_budget > 0:
                self._add_moves(rounds[index], spec, index, groups, pipelined)
        return rounds

    def _add_moves(
        self, scene: PlaybackRound, spec: TransferSpec, index: int, groups: Array, pipelined: bool
    ) -> None:
        step, drawing = spec.plan.rounds[index], self._drawing
        nbytes = spec.payload.bytes_sent(step) / step.repeat
        if step.repeat == 1 and spec.payload.numel and not nbytes.all():  # empty chunks
            step = step.replace(**{name: getattr(step, name)[nbytes > 0] for name in COLUMNS})
            nbytes = nbytes[nbytes > 0]
        step, nbytes = _side_by_side(step, groups), np.tile(nbytes, len(groups))
        src, dst = groups.ravel()[step.src], groups.ravel()[step.dst]
        fabric = without(drawing.topology.fabric, spec.cut)
        most = max(16, min(MOST_MOVES, 12_000 // len(spec.durations)))
        scene["count"], scene["bytes"] = len(step), float(nbytes.sum())
        scene["moves"] = self._moves(fabric, step, src, dst, most)
        if not pipelined:
            load = load_of(fabric, src, dst, step.channel, nbytes)
            busy = load.weights / load.bandwidths / (spec.durations[index] or 1)
            scene["load"] = drawing.loads(load.links, busy)
        if step.repeat > 1 and len(step) <= most:
            scene["upstream"] = step.upstream.tolist()
        numbers = sum(6 + len(move.path) for move in scene["moves"])
        numbers += _size_of(scene["load"]) if "load" in scene else 0
        self.round_budget -= ROUND_FEE + len(step) // 4 + numbers

    def _moves(
        self, fabric: Fabric, step: Round, src: Array, dst: Array, most: int
    ) -> list[ChunkMove]:
        """Describe at most `most` of a round's messages, with the routes that they take."""
        drawing = self._drawing
        picks = np.arange(len(step))
        if len(step) > most:  # then show some of those that can be seen, without their numbers
            seen = np.flatnonzero(drawing.shape_of[src] != drawing.shape_of[dst])
            picks = np.array(_spread_out(seen, most), int)
        owner, links = fabric.paths(src[picks], dst[picks], step.channel[picks])
        paths: dict[int, list[int]] = {pick: [] for pick in picks.tolist()}
        ways = drawing.directions(links)
        for pick, way in zip(
            picks[owner][ways >= 0].tolist(), ways[ways >= 0].tolist(), strict=True
        ):
            paths[pick].append(way)
        numbered = len(step) <= most
        return [
            ChunkMove(
                int(step.chunk[i]) if numbered else None,
                int(step.count[i]),
                bool(step.reduce[i]),
                path,
            )
            for i, path in paths.items()
        ]


def _side_by_side(step: Round, groups: Array) -> Round:
    """Return the round of all sibling groups at once. Its ends are places in `groups.ravel()`."""
    if len(groups) == 1:
        return step
    columns = {name: np.tile(getattr(step, name), len(groups)) for name in COLUMNS}
    offsets = np.repeat(np.arange(0, groups.size, groups.shape[1]), len(step))
    return step.replace(**columns | {end: columns[end] + offsets for end in ("src", "dst")})


def _spread_out(things: Any, most: int) -> list[int]:
    """Pick at most `most` of the things, evenly spaced from the first to the last."""
    picks = np.linspace(0, len(things) - 1, min(most, len(things))).round().astype(int)
    return [int(things[pick]) for pick in picks]


def _size_of(load: LinkLoads) -> int:
    return len(load["edges"]) + len(load["shapes"])


def _is_message(spec: TransferSpec) -> bool:
    return spec.plan.world_size == 2 and spec.plan.fingerprint == MESSAGE.fingerprint
