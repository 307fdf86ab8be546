"""A box as a member of a run between machines: finding the coordinator, describing the run to it, and joining."""
