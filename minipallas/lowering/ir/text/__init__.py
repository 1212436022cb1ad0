"""The IR as text: a printer, and a parser that reads what it prints."""

from .parser import ParseError, parse_kernel
from .printer import kernel_text

__all__ = ["ParseError", "kernel_text", "parse_kernel"]
