"""Caffe's schema, parsing, and the upgrade of old syntax and fork dialects to one form. Nothing here imports torch."""
