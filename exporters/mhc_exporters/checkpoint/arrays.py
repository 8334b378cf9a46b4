"""NumPy arrays as torch tensors."""

import numpy as np
import torch

from mhc_graph_ops.io.tensor_files import BFLOAT16

__all__ = ["as_tensor"]


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory. Unlike torch.from_numpy, it takes bfloat16."""
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
