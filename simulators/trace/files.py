"""Saving and loading a run, as one safetensors file.

The file has two tensors of bytes: "manifest" is JSON, and "arrays" holds the arrays that it refers
to, end to end.
"""

import json
from typing import Any

import numpy as np

from simulators import fileio
from simulators.collectives.payload import Payload
from simulators.collectives.plan import COLUMNS, Plan, Round
from simulators.envelope import FileFormat, open_safetensors
from simulators.errors import InvalidFormat
from simulators.network.topology import from_table, to_table
from simulators.tensors import encoding
from simulators.tensors.encoding import Arrays, Unkeepable
from simulators.trace.encoding import decode_error, encode_error
from simulators.trace.faults import decode_faults, encode_faults
from simulators.trace.record import (
    CallRow,
    MemoryCurve,
    MetricRow,
    Record,
    Refusal,
    Sample,
    SpanRow,
    Stuck,
    Transfer,
    TransferSpec,
)

FORMAT = "collective-lab run"
SAVED_RUN = FileFormat(
    labels={1: {"format": FORMAT}, 2: {"format": FORMAT}},
    checksummed=lambda header, entries: [entries["manifest"], entries["arrays"]],
)
PLAIN = ("world_size", "seed", "time", "output", "peak_memory", "crashed", "warnings")
TABLES: dict[str, Any] = {
    "calls": CallRow,
    "spans": SpanRow,
    "metrics": MetricRow,
}

NOT_IN_VERSION_1 = {"memory": [], "faults": {"columns": [], "rows": []}}


def write(path: fileio.PathLike, run: dict[str, Any]) -> dict[str, list[int]]:
    """Save the fields of a `Run`. Return the ranks whose results were left out, by cause."""
    arrays = Arrays()
    results: list[Any] = []
    lost: dict[str, list[int]] = {}
    for rank, result in enumerate(run["results"]):
        try:
            results.append(encoding.encode(result, arrays))
        except (Unkeepable, RecursionError) as error:
            results.append(None)
            cause = str(error) if isinstance(error, Unkeepable) else "value that contains itself"
            lost.setdefault(cause, []).append(rank)
    manifest = {
        **{name: run[name] for name in PLAIN},
        "topology": to_table(run["topology"]),
        "results": results,
        "error": None if run["error"] is None else encode_error(run["error"], arrays),
        **_encode_record(run["record"], arrays),
    }
    text = json.dumps(manifest).encode()
    entries = {"manifest": np.frombuffer(text, np.uint8), "arrays": np.frombuffer(arrays, np.uint8)}
    SAVED_RUN.write(path, {}, entries)
    return lost


def read(path: fileio.PathLike) -> dict[str, Any]:
    """Load the fields of a `Run`."""
    with open_safetensors(path, "a saved run") as file:
        header = file.header
        if header.get("format") != FORMAT:
            raise InvalidFormat(f"{path} is not a saved run: its 'format' is not {FORMAT!r}.")
        entries = SAVED_RUN.read(file)
        text, arrays = entries.pop("manifest").tobytes(), Arrays(entries.pop("arrays"))
        manifest = (NOT_IN_VERSION_1 if header["version"] == "1" else {}) | json.loads(text)
        return {
            **{name: manifest[name] for name in PLAIN},
            "topology": from_table(manifest["topology"]),
            "results": [encoding.decode(result, arrays) for result in manifest["results"]],
            "error": manifest["error"] and decode_error(manifest["error"], arrays),
            "record": _decode_record(manifest, arrays),
        }


def _encode_record(record: Record, arrays: Arrays) -> dict[str, Any]:
    specs = _numbered(transfer.spec for transfer in record.transfers)
    plans = _numbered(spec.plan for spec in specs)
    return {
        **{
            name: {"columns": row._fields, "rows": getattr(record, name)}
            for name, row in TABLES.items()
        },
        **encode_faults(record.faults),
        "groups": [list(members) for members in record.groups],
        "stuck": record.stuck,
        "sources": record.sources,
        "memory": [[rank, *map(arrays.put, curve)] for rank, curve in record.memory.items()],
        **({"refusals": record.refusals} if record.refusals else {}),
        **({"notes": list(record.notes)} if record.notes else {}),
        **({"op_costs": record.op_costs} if record.op_costs != Record.op_costs else {}),
        **({"representatives": record.representatives} if record.representatives else {}),
        "plans": [_encode_plan(plan, arrays) for plan in plans],
        "shipments": [
            {
                "plan": plans[spec.plan],
                "members": list(spec.members),
                "numel": spec.payload.numel,
                "itemsize": spec.payload.itemsize,
                "edges": encoding.encode(spec.payload.edges, arrays),
                "durations": spec.durations,
                "cut": spec.cut,
                **({} if spec.siblings is None else {"siblings": arrays.put(spec.siblings)}),
            }
            for spec in specs
        ],
        "transfers": [
            [specs[spec], start, end, marks, sample and [arrays.put(sample[0]), sample[1]]]
            for spec, start, end, marks, sample in record.transfers
        ],
    }


def _decode_record(data: dict[str, Any], arrays: Arrays) -> Record:
    plans = [_decode_plan(plan, arrays) for plan in data["plans"]]
    specs = []
    for entry in data["shipments"]:
        plan, edges = plans[entry["plan"]], encoding.decode(entry["edges"], arrays)
        payload = Payload(entry["numel"], entry["itemsize"], plan.chunks, edges)
        repeats = [step.repeat for step in plan.rounds]
        members, cut = entry["members"], tuple(entry.get("cut", ()))
        siblings = arrays.take(*entry["siblings"]) if "siblings" in entry else None
        durations = entry["durations"]
        specs.append(TransferSpec(plan, members, payload, durations, repeats, cut, siblings))
    tables: dict[str, Any] = {
        name: [row(**dict(zip(data[name]["columns"], r, strict=True))) for r in data[name]["rows"]]
        for name, row in TABLES.items()
    }
    return Record(
        **tables,
        faults=decode_faults(data),
        transfers=[
            Transfer(specs[i], start, end, marks, kept and Sample(arrays.take(*kept[0]), kept[1]))
            for i, start, end, marks, kept in data["transfers"]
        ],
        groups=data["groups"],
        stuck=[Stuck(tuple(r), doing, line, tuple(w)) for r, doing, line, w in data["stuck"]],
        sources=data["sources"],
        refusals=[Refusal(*row) for row in data.get("refusals", ())],
        notes=dict.fromkeys(data.get("notes", ())),
        op_costs=data.get("op_costs", Record.op_costs),
        representatives=data.get("representatives", []),
        memory={
            rank: MemoryCurve(arrays.take(*times), arrays.take(*held))
            for rank, times, held in data["memory"]
        },
    )


def _encode_plan(plan: Plan, arrays: Arrays) -> dict[str, Any]:
    """Store the rounds, and not just the algorithm's name: a later release may plan otherwise."""
    head = ("collective", "world_size", "chunks", "name", "root", "extra")
    rounds = [
        {"stride": step.stride, "repeat": step.repeat}
        | {name: _encode_column(getattr(step, name), arrays) for name in COLUMNS}
        for step in plan.rounds
    ]
    return {name: getattr(plan, name) for name in head} | {"rounds": rounds}


def _encode_column(column: Any, arrays: Arrays) -> Any:
    return encoding.encode(column.astype(np.min_scalar_type(column.max(initial=0))), arrays)


def _decode_plan(data: dict[str, Any], arrays: Arrays) -> Plan:
    rounds = [
        Round(**{name: encoding.decode(value, arrays) for name, value in step.items()})
        for step in data["rounds"]
    ]
    data["rounds"] = rounds
    return Plan(**data)


def _numbered(things: Any) -> dict[Any, int]:
    return {thing: number for number, thing in enumerate(dict.fromkeys(things))}
