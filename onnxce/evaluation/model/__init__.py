"""A model with the loss attached: what is known of it, its graph, and the checks on what it gives."""
