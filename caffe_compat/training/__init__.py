"""Solvers, their schedules and snapshots, and runs of several stages or processes."""
