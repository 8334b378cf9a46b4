"""The chips' names, and what their kernels take."""
