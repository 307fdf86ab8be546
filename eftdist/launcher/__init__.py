"""This machine, the other nodes, and the processes of a run: starting, meeting, watching and ending them."""
