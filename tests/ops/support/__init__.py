"""What the tests of all families are written with. Nothing here knows a particular case."""
