"""Nodes that leave and join a run under `--min-nodes`. No torch is imported, so a coordinator runs on any machine.

torch's store and gloo take any caller, a frozen store ignores timeouts, and nothing interrupts a gloo transfer to a
peer that has gone. So these nodes speak over sockets of their own, and one coordinator decides who belongs.
"""
