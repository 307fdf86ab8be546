"""From files, local or on the hub, to documents: each format's reader, and the order in which files are read."""
