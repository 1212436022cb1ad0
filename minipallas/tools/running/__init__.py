"""Runs a user's script, tests or notebook, on a posed chip if asked, and records its kernels."""
