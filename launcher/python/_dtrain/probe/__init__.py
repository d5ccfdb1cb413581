"""What watches a running rank: its errors, steps, collectives, loaders and prompts."""
