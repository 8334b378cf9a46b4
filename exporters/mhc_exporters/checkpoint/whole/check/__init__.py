"""Checking a whole export against transformers, one layer at a time."""
