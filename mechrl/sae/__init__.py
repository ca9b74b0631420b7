"""Sparse autoencoders that are judged by whether the agent still plays."""
