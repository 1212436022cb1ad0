"""Passes and checks that no one target owns."""
