"""The `nccl-spawn` script of copies that are already installed imports `main` from here."""

from .._cli.main import main

__all__ = ["main"]
