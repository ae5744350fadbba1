"""The `stiefel` command: experiments from configs."""

from ._cli import main

__all__ = ["main"]
