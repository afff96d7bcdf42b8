"""One file for each op: its inputs, its formula, and how each library is called."""
