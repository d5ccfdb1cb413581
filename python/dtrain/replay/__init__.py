"""Repeats steps that have gone wrong, and finds where a value that is not finite comes from."""
