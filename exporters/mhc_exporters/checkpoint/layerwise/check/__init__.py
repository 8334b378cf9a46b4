"""Comparing a written model with transformers, one layer at a time and on the same input."""
