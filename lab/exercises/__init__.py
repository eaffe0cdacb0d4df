"""Exercises that run the reader's answer and say what is wrong with it.

Each lesson has a module of them here, written with the same few names that teachers use.
"""

from lab.exercises.attempt import Attempt
from lab.exercises.checking import Exercise, Verdict, exercise, withhold_solutions

__all__ = ["exercise", "Exercise", "Attempt", "Verdict", "withhold_solutions"]
