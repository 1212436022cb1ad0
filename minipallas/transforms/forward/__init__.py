"""Forward mode: `jvp` of a call, as a call with a second ref for each tangent."""
