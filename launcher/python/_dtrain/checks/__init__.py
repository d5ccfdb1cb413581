"""Looks for the mistakes that raise nothing. docs/python/checks.md says what each check does."""
