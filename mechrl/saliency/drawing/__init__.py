"""Showing maps: charts, overlays and movies."""
