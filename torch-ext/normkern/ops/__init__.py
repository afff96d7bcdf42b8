"""One module or package for each op family: its public functions, operators and CPU path."""
