"""Measures what an optimizer or an exchange does to the loss. None of these needs root."""
