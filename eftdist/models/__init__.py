"""What a run needs of a model: its shape, its weights on disk, and its loss."""
