"""Reverse mode: from a call, the calls that pull cotangents back through it."""
