"""Checking a recognised site numerically, and putting the fused node in its place."""
