"""Searching for the bugs that one lucky order of events hides.

A run repeats exactly, so it shows one order. The search makes many runs, each with a few faults.
`sites.py` learns where order can matter, `aiming.py` makes faults for those places, `agenda.py`
chooses among them, `symptoms.py` judges each run, and `shrinking.py` reduces what has failed.
`search.py` has the loop, and is the place to start reading.
"""

from simulators.bugs.entry import find_bugs

__all__ = ["find_bugs"]
