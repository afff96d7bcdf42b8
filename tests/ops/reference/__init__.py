"""The tests' own account of what each op computes."""
