"""What happens to us when torch changes its private names, or removes its legacy exporter."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mhc_exporters

# The rest of torch.onnx was imported with the exporter in place, as a release without it would be consistent too.
WITHOUT_LEGACY_EXPORTER = """
import pkgutil, sys
import torch, torch.onnx

gone = [module.name for module in pkgutil.iter_modules(torch.onnx.__path__) if module.name.startswith("symbolic_")]
for name in [*gone, "utils"]:
    sys.modules[f"torch.onnx.{name}"] = None
sys.modules["torch.onnx._internal.torchscript_exporter.utils"] = None
for name, member in list(vars(torch.onnx).items()):
    origin = f"{getattr(member, '__module__', '')} {getattr(member, '__name__', '')}"
    if name in [*gone, "utils"] or "torchscript_exporter" in origin:
        delattr(torch.onnx, name)
assert not hasattr(torch.onnx, "register_custom_op_symbolic")

import mhc_onnx, mhc_onnx.torch

path = sys.argv[1]
model = mhc_onnx.torch.HyperConnection(torch.nn.Linear(8, 8), 8).eval()
x = torch.randn(2, 3, 4, 8)
findings = mhc_onnx.torch.export(model, (x,), path)
assert sorted(finding.op_type for finding in findings) == ["MhcPost", "MhcPreSinkhorn"]
session = mhc_onnx.Session(path)
(y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
torch.testing.assert_close(torch.from_numpy(y), model(x), rtol=0, atol=1e-4)
try:
    mhc_onnx.torch.export(model, (x,), path, dynamo=False)
except mhc_onnx.MhcError as error:
    print(error)
"""


@pytest.mark.slow
def test_import_and_export_survive_the_removal_of_the_legacy_exporter(tmp_path):
    command = [sys.executable, "-c", WITHOUT_LEGACY_EXPORTER, tmp_path / "model.onnx"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "no longer has the legacy exporter. Leave out dynamo=False" in result.stdout


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_torch_names(source):
    """Private parts of a path that starts at torch, and private members of tensors, modules and operators."""
    members = {*dir(torch.Tensor), *dir(torch.nn.Module()), *dir(torch.ops.aten.add.Tensor)}
    paths = []
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            paths.append(ast.unparse(node))
            if node.attr in members and ast.unparse(node.value) != "self":
                found.append(node.attr)
    return found + [path for path in paths if path.startswith("torch.") and any(map(is_private, path.split(".")))]


def test_only_compat_uses_private_names_of_torch():
    package = Path(mhc_exporters.__file__).parent
    users = [str(file.relative_to(package)) for file in package.rglob("*.py") if private_torch_names(file.read_text())]
    assert users == ["compat.py"]


@pytest.mark.parametrize("line", ["from torch.utils import _pytree", "import torch._C", "torch._ops.X", "x._base"])
def test_each_way_to_use_a_private_name_is_found(line):
    assert private_torch_names(line)
