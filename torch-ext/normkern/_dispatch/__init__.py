"""What every op family shares: defining operators, routing their calls, and checking arguments."""

from .library import Gradient, define
from .out_form import OutForm, on_copy_of_input

__all__ = ["Gradient", "OutForm", "define", "on_copy_of_input"]
