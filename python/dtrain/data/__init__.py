"""Gives data loaders a place that can be saved. It is not public."""
