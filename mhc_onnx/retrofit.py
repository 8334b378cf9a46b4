"""Adding mHC to a pretrained model. After importing this, transformers' Auto classes load a model that was saved so."""

# ruff: noqa: E402
from mhc_exporters.extras import require

require("transformers")

from mhc_exporters.retrofit import add_mhc

__all__ = ["add_mhc"]
