"""The study of two-stream boundary networks, after the thesis."""
