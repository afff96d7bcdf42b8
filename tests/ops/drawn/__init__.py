"""Calls that Hypothesis draws. Only this folder and each family's `drawn.py` import it."""
