"""What `minipallas.triton` exports, beyond the shared language."""
