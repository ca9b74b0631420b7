"""Shapley explanations of behaviour, outcome and prediction."""
