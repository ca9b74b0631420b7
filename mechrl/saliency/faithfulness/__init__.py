"""Scores of how well a map predicts what the agent does."""
