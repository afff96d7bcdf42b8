"""A folder for each family: its cases, and the tests of what only that family does."""
