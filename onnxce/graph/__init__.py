"""The checked builder, and reading and writing models."""
