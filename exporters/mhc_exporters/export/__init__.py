"""Tracing any module, and finishing its graph."""
