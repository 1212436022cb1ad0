"""What is known about a kernel: its integers, what it touches, and what depends on what."""
