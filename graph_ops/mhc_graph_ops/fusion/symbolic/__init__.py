"""Symbolic execution: what each value of a site is, for one token."""
