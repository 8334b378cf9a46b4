"""Manifold-constrained hyper-connections (mHC) as fused ONNX nodes.

The public names are listed in `_api.py`, which is imported when one of them is first used. So `mhc-onnx --help` does
not wait for onnx and onnxruntime. Only `mhc_onnx.torch` imports torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mhc_onnx import ascend as ascend
    from mhc_onnx._api import *  # noqa: F403

    __version__: str
else:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("mhc-onnx")
        if name == "ascend":
            return importlib.import_module("mhc_onnx.ascend")
        api = importlib.import_module("mhc_onnx._api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
