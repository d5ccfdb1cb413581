"""The side process that keeps a run in an object store; see docs/python/spot-machines.md."""
