"""Layered moving scenes with exact flow and boundaries."""
