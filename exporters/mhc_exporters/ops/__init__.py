"""The mHC operators in PyTorch: formulas, registration, the functions and the module."""
