"""What reverse mode cannot do, with the ways around it."""

from __future__ import annotations

from ...core.errors import TransformationError
from ...core.location import Location

CUSTOM_VJP = "Wrap the call in jax.custom_vjp, and write a kernel for the backward pass."


def refusal(
    kernel: str, reason: str, location: Location | None, remedy: str = CUSTOM_VJP
) -> TransformationError:
    return TransformationError(
        transformation="reverse-mode differentiation (jax.grad, jax.vjp)",
        kernel=kernel,
        reason=reason,
        remedy=remedy,
        location=location,
    )
