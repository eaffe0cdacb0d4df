"""Fit the figures that only whole steps show, and print each family's error when it is left out.

    python tools/fit_steps.py [--write] [--keep FILE]

Simulating all the published steps takes a quarter of an hour on two cores, which is too long for
the inside of a fit. So each is simulated once, with the figures that are in `jobs.toml`. A step's
time is nearly linear in them, and the fit moves along its slopes. If it moves far, run it again.
"""

import argparse
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import published_steps
import tomli_w
from scipy.optimize import least_squares
from tqdm import tqdm

from simulators import phrases
from simulators.op_costs import figures
from simulators.planning.screening import Screening

SLOWDOWNS = "heat", "untuned_attention", "extra_traffic"
TIME_FIGURES = *SLOWDOWNS, "contention"
NOISE = 0.03  # errors beyond this count by their size, and not by its square


def measure(step):
    """Return a step's time with the figures at 0, its slope for each, and its tensors' bytes."""
    stored = figures.stored("jobs")

    def roughly(**changes):
        with mock.patch.dict(stored, changes):
            return Screening(step.model, step.topology).compute_seconds(step.layout)

    simulated, present = step.simulate(), roughly()
    slopes = [roughly(**{name: stored[name] + 1}) - present for name in SLOWDOWNS]
    slopes.append(simulated.hidden)
    at_zero = simulated.seconds - np.dot(slopes, [stored[name] for name in TIME_FIGURES])
    return at_zero, slopes, simulated.tensor_bytes


class LinearModel:
    """Published values, each predicted as a constant and its slopes times the figures."""

    def __init__(self, families, constants, slopes, published):
        self.families, published = np.array(families), np.array(published)
        self._constants, self._slopes = constants / published, slopes / published[:, None]

    def errors(self, values):
        return self._constants + self._slopes @ values - 1

    def fit(self, without=None):
        """A family counts by the root of its number of rows, since those are much alike."""
        kept = self.families != without
        _, which, sizes = np.unique(self.families, return_inverse=True, return_counts=True)

        def residuals(values):
            errors = self.errors(values)
            losses = (np.hypot(errors, NOISE) - NOISE) / np.sqrt(sizes[which])
            return (np.sign(errors) * np.sqrt(losses))[kept]

        return least_squares(residuals, np.full(self._slopes.shape[1], 0.1), bounds=(0, np.inf)).x

    def left_out(self):
        """Return each row's error under the figures that the other families give."""
        errors = np.zeros(len(self.families))
        for family in set(self.families):
            own = self.families == family
            errors[own] = self.errors(self.fit(without=family))[own]
        return errors

    def table(self, **columns):
        """Return the mean size of each column's errors in each family, and the last one's bias."""
        groups = {name: self.families == name for name in dict.fromkeys(self.families)}
        rows = [
            [
                str(name),
                str(own.sum()),
                *(f"{np.abs(errors[own]).mean():.1%}" for errors in columns.values()),
                f"{[*columns.values()][-1][own].mean():+.1%}",
            ]
            for name, own in (groups | {"all": self.families != ""}).items()
        ]
        return phrases.table([["family", "steps", *columns, "bias"], *rows])


def fit_times(steps, measured):
    constants, slopes, _ = map(np.array, zip(*measured, strict=True))
    published = [step.seconds for step in steps]
    model = LinearModel([step.family for step in steps], constants, slopes, published)
    values, errors = model.fit(), model.left_out()
    guesses = np.array([step.at_share_of_peak(0.4) / step.seconds - 1 for step in steps])
    unfitted, fitted = model.errors(0 * values), model.errors(values)
    print(model.table(guess=guesses, unfitted=unfitted, fitted=fitted, left_out=errors), "\n")
    worst = max(np.abs(errors[model.families == name]).mean() for name in set(model.families))
    found = dict(zip(TIME_FIGURES, values, strict=True))
    return found | {"time_error": np.abs(errors).mean(), "worst_time_error": worst}


def fit_memory(steps, measured):
    pairs = zip(steps, measured, strict=True)
    rows = [(step.family, own[2], step.peak_memory) for step, own in pairs if step.peak_memory]
    families, tensors, published = map(np.array, zip(*rows, strict=True))
    model = LinearModel(families, tensors, np.full((len(rows), 1), 1e9), published)
    values, errors = model.fit(), model.left_out()
    print(
        model.table(unfitted=model.errors(0 * values), fitted=model.errors(values), left_out=errors)
    )
    return {"overhead": 1e9 * values[0], "memory_error": np.abs(errors).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--keep", type=Path, help="where the simulations are kept for another fit")
    options, steps = parser.parse_args(), published_steps.read()
    if options.keep and options.keep.exists():
        measured = pickle.loads(options.keep.read_bytes())
    else:
        with ProcessPoolExecutor() as pool:
            measured = list(tqdm(pool.map(measure, steps), total=len(steps)))
        if options.keep:
            options.keep.write_bytes(pickle.dumps(measured))
    found = fit_times(steps, measured) | fit_memory(steps, measured)
    text = tomli_w.dumps({name: float(f"{round(value, 4):.3g}") for name, value in found.items()})
    print(f"\n{text}")
    if options.write:
        head = "# Written by tools/fit_steps.py. figures.py says what each figure means.\n\n"
        Path(figures.__file__).with_name("jobs.toml").write_text(head + text, "utf-8")


if __name__ == "__main__":
    main()
