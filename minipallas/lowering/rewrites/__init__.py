"""Users' rules that see several ops at once: rewrites of a pattern, and passes."""
