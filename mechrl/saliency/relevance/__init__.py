"""Layer-wise relevance propagation, and what is built on it."""
