"""What every op family shares: defining operators, routing their calls, and checking arguments."""

from .library import Gradient, define

__all__ = ["Gradient", "define"]
