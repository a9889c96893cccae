"""Conditions on the values in tensors, and the ways through a model that they open."""
