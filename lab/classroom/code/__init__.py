"""Notebooks and scripts as programs: their cells, their statements, and what those need."""
