"""The side process that keeps a run in an object store. docs/mirror.md describes it."""
