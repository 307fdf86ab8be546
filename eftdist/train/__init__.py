"""A run: its set-up, its batches, the loop and its metrics."""
