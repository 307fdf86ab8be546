"""Measures what each added node gains, with all the nodes of a run simulated in one process."""
