"""Saliency from hiding a part of the observation and running the agent again."""
