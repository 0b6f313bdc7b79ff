"""The examples in docstrings run, given only the imports that the API reference names."""

import doctest
from importlib import import_module

import pytest
from support.docs import ROOT, blocks, run_python

SOURCE, REFERENCE = ROOT / "src", ROOT / "docs" / "api.md"
# Found by their text, so that no other module, such as a Triton kernel, is imported.
MODULES = [
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_examples(name, tmp_path, monkeypatch):
    if name.startswith("torchcaps.export"):
        for extra in ("onnx", "onnxscript", "onnxruntime"):
            pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    subpackage = ".".join(name.split(".")[:2])
    variables = {}
    run_python(REFERENCE, blocks(REFERENCE)[0], variables)
    exec(f"from {subpackage} import *", variables)

    result = doctest.testmod(import_module(name), globs=variables, verbose=False, report=False)
    assert result.attempted and not result.failed
