"""Agents, sites, edits, directions, targets and results: the only code that registers hooks."""

from mechrl.core import targets as targets
