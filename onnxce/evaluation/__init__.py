"""Evaluating models on data, with the loss inside the graph."""
