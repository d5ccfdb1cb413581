"""An adapter for each tracker, and the process that sends a run to one."""
