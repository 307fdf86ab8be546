"""A run: its set-up, its batches, the loop, its metrics, and estimates of what it will cost."""
