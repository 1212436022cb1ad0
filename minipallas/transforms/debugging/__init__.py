"""Makes `jax.debug_nans`, `jax.debug_infs` and `checkify` see into a kernel."""
