"""Finding sites, and reading their weights and attributes off the symbolic values."""
