"""The weights that we trained, each with its card."""
