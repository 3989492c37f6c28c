"""Command-line entry points. Each command parses its flags and calls one library function."""
