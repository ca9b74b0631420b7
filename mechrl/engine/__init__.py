"""The dataflow graph, and the computations that methods share."""
