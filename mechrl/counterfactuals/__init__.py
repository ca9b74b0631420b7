"""Changing the state of a game to test an explanation."""
