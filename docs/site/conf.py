"""Sphinx's settings for `make docs`. The repository's root is the source, so its links all work."""

import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE), str(HERE.parents[1] / "tools")]

project = html_title = "Collective Lab"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "generated",
]
root_doc = "docs/index"
include_patterns = ["CONTRIBUTING.md", "docs/**", "examples/*/README.md", "notebooks/*.ipynb"]
exclude_patterns = ["docs/site/**"]

html_theme = "furo"
html_extra_path = ["index.html"]
html_show_copyright = html_show_sourcelink = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the lessons are shown with their stored outputs
# IPython runs a shell command that is continued with a backslash, but its lexer does not know it.
suppress_warnings = ["misc.highlighting_failure"]

default_role = "literal"
add_module_names = autosummary_generate = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True
viewcode_follow_imported_members = True
