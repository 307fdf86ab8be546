"""Which ranks form which groups, how tensors move between them, and the 1-bit codec."""
