"""Checks of models, of their data and of their device. Each runs the models, and yields findings."""
