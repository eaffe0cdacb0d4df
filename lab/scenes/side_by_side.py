"""A faulty run beside the healthy one, for the fault injector and for the findings of a search."""

from collections.abc import Sequence

from lab.scenes import faults
from lab.scenes.experiment import Ending, ObservedRun
from lab.scenes.fault_impact import corrupted_at, spread
from lab.scenes.metrics import metrics
from lab.scenes.network import Drawing
from lab.scenes.playback import playback
from lab.scenes.schema import Scene
from lab.scenes.schema.runs import PartingMark
from lab.scenes.timeline import timeline
from simulators import phrases
from simulators.bugs.findings import NO_PROOF, Finding, Findings

MOST_FINDINGS = 8


def side_by_side(
    usual: ObservedRun, observed: ObservedRun, drawing: Drawing, endings: Sequence[Ending | None]
) -> Scene:
    """Build the panels that compare two runs. `endings` is as for `spread`."""
    healthy, faulty = usual.run, observed.run
    corrupted = corrupted_at(usual, observed)
    story = faults.story(faulty)
    if downstream := corrupted.keys() - faults.corrupted(faulty).keys():
        story["lines"][0]["text"] += f" Later calls spread that to {phrases.ranks(downstream)}."
    window = (0.0, max(healthy.time, faulty.time))
    curves = ["metrics"] if healthy.record.metrics else []
    return {
        "panels": ["network", "spread", "timeline", *curves, "code"],
        "window": window,
        "folds": faults.folds([healthy, faulty], window),
        "faults": story,
        "network": faults.damaged(faulty, drawing, corrupted),
        "playback": playback(faulty.record, drawing, window, None),
        "timeline": timeline(faulty, None, window, healthy, corrupted),
        "metrics": metrics({"healthy": healthy, "faulty": faulty}, "step"),
        "spread": spread(usual, observed, endings),
        "opensAt": min((fired.start for fired in faults.fired_faults(faulty)), default=0),
    }


def search_scene(found: Finding | Findings) -> Scene:
    """Build the scene of a search, which has a scene of its own for each finding."""
    if isinstance(found, Finding):
        return _finding_scene(found)
    notes = [found.account, "" if found else NO_PROOF]
    if len(found) > MOST_FINDINGS:
        notes.append(f"Only the first {MOST_FINDINGS} are drawn.")
    return {
        "title": f"Found {phrases.counted(len(found), 'bug') if found else 'no bug'}",
        "panels": [],
        "account": " ".join(filter(None, notes)),
        "findings": [_finding_scene(finding) for finding in found[:MOST_FINDINGS]],
    }


def _finding_scene(finding: Finding) -> Scene:
    first, restarts, parting = finding.attempts[0], len(finding.attempts) - 1, finding.parting
    runs = ObservedRun.of(finding.undisturbed), ObservedRun.of(first)
    scene = side_by_side(*runs, Drawing(first.topology), [None] * first.world_size)
    scene["spread"]["error"] = ""  # the symptom has it
    scene["panels"] = ["timeline", *(name for name in scene["panels"] if name != "timeline")]
    scene["title"], scene["code"], remark = finding.summary, finding.code, ""
    if restarts:
        remark = (
            f"The job was restarted {phrases.counted(restarts, 'time')}. The faulty run below is "
            "its first attempt, while the symptom is that of the whole job."
        )
    elif not finding.faults:
        remark = "There is only one run, since it needs no fault to go wrong."
        scene["timeline"] = timeline(first, None, scene["window"])
    if remark:  # the tables would compare results that are not there
        scene["panels"].remove("spread")
        del scene["spread"]
    scene["symptom"] = {"text": finding.symptom, "parting": str(parting or ""), "note": remark}
    if parting:
        rows = [row for row, rank in enumerate(scene["timeline"]["ranks"]) if rank == parting.rank]
        scene["timeline"]["parting"] = PartingMark(parting.time, rows[-1] if rows else None)
        scene["opensAt"] = parting.time
    return scene
