"""Turns PyTorch's objects into named pieces, and back. It is not public."""
