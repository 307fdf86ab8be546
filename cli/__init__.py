"""The command line: it parses, calls eftdist and prints. Heavy imports wait until a command runs."""
