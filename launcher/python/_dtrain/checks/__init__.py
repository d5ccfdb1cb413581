"""Looks for the mistakes that raise nothing. docs/checks.md says what each check does."""
