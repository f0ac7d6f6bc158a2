"""Where a model on its device, or a quantised model, departs from its reference."""
