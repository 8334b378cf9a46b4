"""Edits of a whole model in memory."""
