"""Reads and tokenizes documents, and gives each step its rows."""
