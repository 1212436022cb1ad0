"""Commands for those who change a lowering: explain, lower, verify, diff and matrix."""
