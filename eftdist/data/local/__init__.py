"""Corpora on the disk: which files they are, what each is for, and the documents in each."""
