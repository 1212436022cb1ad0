"""What a kernel is written with: specs, refs, memory spaces and the primitives."""
