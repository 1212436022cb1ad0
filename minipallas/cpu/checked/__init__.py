"""Checked mode: passes that make a kernel look for its own faults."""
