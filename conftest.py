"""Running the lessons as tests, where nbval is installed. A GPU machine need not have it."""

import functools
import gc
import os
import signal

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # idle threads of BLAS and PyTorch spin on the other core
os.environ["TQDM_DISABLE"] = "1"  # whether a progress bar appears depends on the machine
# A shell's background job starts with Ctrl-C ignored, and the tests that press it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

PYTORCH_LESSONS = ("17-your-own-pytorch-script.ipynb", "project.ipynb")
SLOW_LESSONS = (
    "15-experiments-on-dask.ipynb",
    "18-planning-a-large-run.ipynb",
    "19-experts-and-long-context.ipynb",
    "20-sharded-tensors.ipynb",
    "21-rpc-and-sharded-embeddings.ipynb",
    "22-finding-hidden-bugs.ipynb",
)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "pytorch: starts real PyTorch, so is slow, and skips without"
    )
    if config.pluginmanager.hasplugin("nbval"):
        vars(config.option).update(nbval=True, nbval_current_env=True, nbval_cell_timeout=120)


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in SLOW_LESSONS:
            item.add_marker(pytest.mark.slow)
        if item.path.name in PYTORCH_LESSONS or item.get_closest_marker("pytorch"):
            item.add_marker(pytest.mark.slow)
            if reason := _why_pytorch_cannot_run():
                item.add_marker(pytest.mark.skip(reason=reason))


@functools.cache
def _why_pytorch_cannot_run():
    # Not at the top, since NumPy must be imported after OMP_NUM_THREADS is set.
    from simulators.errors import BackendUnavailable
    from simulators.pytorch import installation

    try:
        return installation.check()
    except BackendUnavailable as error:
        return str(error)


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk through thousands of tests


def pytest_collectstart(collector):
    # nbval's kernel does not count cells, so there a line is always in "In[1]".
    if hasattr(collector, "sanitize_patterns"):
        collector.sanitize_patterns[r"In\[\d+\]"] = "In[n]"
        collector.skip_compare += ("text/markdown",)  # the line that is saved under each picture
