"""The view of what `sim.find_bugs` has found."""

from lab.plots.side_by_side import of_search
from lab.plots.style import NotebookFigure
from lab.scenes.side_by_side import search_scene
from lab.widgets.base import View
from simulators.bugs.findings import Finding, Findings


class FindingsView(View):
    """The bugs that a search has found, each with its faulty run beside the undisturbed one.

    Choose a finding for its symptom, the panels of `FaultInjector`, and the code that repeats it.
    A ring on the timeline marks the first call at which the two runs part. Of a job that was
    restarted, the first attempt is drawn. With no finding, the view says what was tried.

    After `import lab`, this is what the findings, or one of them, show at the end of a cell.

    Example:
        >>> lab.FindingsView(sim.find_bugs(lambda rank: dist.barrier(), 2, tries=5))
        Found no bug. The search made 5 runs with delays...
    """

    def __init__(self, found: Finding | Findings) -> None:
        if not isinstance(found, Finding | Findings):
            raise TypeError(
                "FindingsView takes what sim.find_bugs returns, or one finding of that, not "
                f"{type(found).__name__}."
            )
        self._scene, self._text = search_scene(found), repr(found)

    def figure(self) -> NotebookFigure:
        """Return the findings' text, and the first one's timeline, as a Matplotlib figure."""
        return of_search(self._scene)

    def __repr__(self) -> str:
        return self._text
