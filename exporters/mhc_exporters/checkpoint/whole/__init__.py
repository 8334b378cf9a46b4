"""Exporting a model of any other family, which is loaded and traced whole."""
