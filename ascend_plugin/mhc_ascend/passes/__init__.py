"""The edits that make the ATC copy."""
