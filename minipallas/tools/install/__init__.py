"""Makes `jax.experimental.pallas` mean minipallas, for code that cannot be edited."""

from .installation import install, installed, kept_submodule, uninstall

__all__ = ["install", "installed", "kept_submodule", "uninstall"]
