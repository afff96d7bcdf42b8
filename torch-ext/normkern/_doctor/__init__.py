"""Checks an installation on the machine that it is to run on."""

from .report import doctor

__all__ = ["doctor"]
