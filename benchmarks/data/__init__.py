"""Rows as a stream, against a hub on loopback."""
