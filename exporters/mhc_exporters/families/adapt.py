"""Which stand-in goes where, for as long as an export lasts."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from torch import nn

from mhc_exporters.families import compression, direct_sites, experts, glm5_next
from mhc_exporters.families.legacy_shims import LegacyShims
from mhc_exporters.families.tensor_cache import TensorCache
from mhc_graph_ops.errors import MhcError

__all__ = ["TESTED_TRANSFORMERS", "changed_internal", "exportable", "family_of"]

TESTED_TRANSFORMERS = "5.27.1"

# Functions of each family's modeling file.
_FUNCTIONS: dict[str, list[Any]] = {
    "deepseek_v4": [compression.prepare_compression_groups, compression.select_topk_indices],
    "glm5_next": [compression.prepare_compression_groups, compression.select_compression_indices],
    "hy_v4": [compression.select_indexer_tokens],
}
# Methods, by the name of the class that defines them.
_METHODS: dict[str, tuple[str, Callable[..., Any]]] = {
    "DeepseekV4Experts": ("forward", experts.forward),
    "Glm5NextTextExperts": ("forward", experts.forward),
    "HYV4Experts": ("forward", experts.forward),
    "Glm5NextTextAttention": ("expand_kv", glm5_next.expand_kv),
    "Glm5NextTextLinearAttention": ("forward", glm5_next.linear_attention),
}
_HYPER_CONNECTIONS = ("DeepseekV4HyperConnection", "Glm5NextTextHyperConnection")
_MODELING_FILES = {family: f"transformers.models.{family}.modeling_{family}" for family in _FUNCTIONS}


def family_of(module: nn.Module) -> str | None:
    """The transformers model family that a module's class belongs to or derives from, among those known here."""
    files = {cls.__module__ for cls in type(module).__mro__}
    return next((family for family, file in _MODELING_FILES.items() if file in files), None)


@contextlib.contextmanager
def exportable(model: nn.Module, *, dynamo: bool, route: bool) -> Iterator[None]:
    """Lets any known transformers modules within `model` be traced. Everything is put back afterwards."""
    modules = [module for module in model.modules() if family_of(module)]
    with contextlib.ExitStack() as undo:
        for family in {str(family_of(module)) for module in modules}:
            modeling = sys.modules[_MODELING_FILES[family]]
            for function in _FUNCTIONS[family]:
                _require_same_arguments(modeling, function)
                undo.enter_context(mock.patch.object(modeling, function.__name__, function))
        for config in {id(module.config): module.config for module in modules if hasattr(module, "config")}.values():
            undo.enter_context(mock.patch.dict(vars(config), use_cache=False, _attn_implementation_internal="eager"))
        for module in modules:
            _adapt_module(module, route, undo)
        if modules and not dynamo:
            undo.enter_context(LegacyShims())
        yield


def changed_internal(what: str) -> MhcError:
    """`what` is a clause, such as "it has no function compress_kv"."""
    return MhcError(
        f"transformers {sys.modules['transformers'].__version__} has changed an internal that the export stands in "
        f"for: {what}. Upgrade mhc-onnx, or install transformers {TESTED_TRANSFORMERS}."
    )


def _require_same_arguments(modeling: ModuleType, stand_in: Callable[..., Any]) -> None:
    """A stand-in would drop an argument that it does not know, without a word."""
    name = f"{modeling.__name__.rpartition('.')[2]}.{stand_in.__name__}"
    if not hasattr(modeling, stand_in.__name__):
        raise changed_internal(f"{name} is gone")
    known = inspect.signature(stand_in).parameters
    for argument in inspect.signature(getattr(modeling, stand_in.__name__)).parameters.values():
        if argument.name not in known and argument.kind != argument.VAR_KEYWORD:
            raise changed_internal(f"{name} has a new argument, {argument.name}")


def _adapt_module(module: nn.Module, route: bool, undo: contextlib.ExitStack) -> None:
    if type(module).__name__.endswith("Attention"):
        undo.enter_context(module.register_forward_pre_hook(_refuse_stock_cache, with_kwargs=True))
    for class_name, (method, stand_in) in _METHODS.items():
        if _inherits(module, class_name, method):
            undo.enter_context(mock.patch.object(module, method, functools.partial(stand_in, module)))
    if (
        route
        and any(_inherits(module, name, "forward") for name in _HYPER_CONNECTIONS)
        and direct_sites.can_route(module)
    ):
        undo.enter_context(mock.patch.object(module, "forward", functools.partial(direct_sites.forward, module)))


def _inherits(module: nn.Module, class_name: str, method: str) -> bool:
    """Whether the module's method is the one that transformers' class defines. A user's own is never replaced."""
    owner = next((cls for cls in type(module).__mro__ if method in vars(cls)), object)
    return method not in vars(module) and owner.__name__ == class_name and owner.__module__ in _MODELING_FILES.values()


def _refuse_stock_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    cache = kwargs.get("cache")
    if cache is not None and not isinstance(cache, TensorCache):
        raise MhcError(
            f"{type(module).__name__} was given a {type(cache).__name__}, whose trace is wrong at other lengths. "
            "Pass use_cache=False, or export a model with a KV cache with `mhc-onnx export`."
        )
