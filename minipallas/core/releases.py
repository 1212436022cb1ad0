"""The releases of JAX with which minipallas is tested. Any other is tried, and may well work."""

import jax

TESTED = ("0.10.2", "0.11.2", "0.12.1", "0.12.2")


def is_tested() -> bool:
    """Whether the installed JAX is a tested release."""
    return jax.__version__ in TESTED


def advice() -> str:
    """A remedy for a failure that the installed JAX may have caused."""
    return (
        f"minipallas is tested with jax {', '.join(TESTED[:-1])} and {TESTED[-1]}. "
        f'Upgrade minipallas, or run: pip install "jax=={TESTED[-1]}"'
    )
