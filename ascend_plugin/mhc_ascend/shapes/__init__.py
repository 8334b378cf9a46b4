"""The input shapes that a model is compiled for: those that the user gives, and those of a fixed length."""
