"""The networks that we offer, one folder a model."""
