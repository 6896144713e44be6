"""Weight files in and out, and fitting them to a network."""
