"""Times every op and format at random shapes, to find the cliffs between the suites' cells."""
