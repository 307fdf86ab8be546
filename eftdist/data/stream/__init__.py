"""Rows as a stream: windows of rows that are made while a run trains, and a run's place among them."""
