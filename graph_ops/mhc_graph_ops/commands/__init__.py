"""The work of each command, from file to file."""
