"""Circuits: the nodes and edges that are enough for a behaviour, on any architecture."""
