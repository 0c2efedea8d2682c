"""A newcomer can tell what each class is: it has a name of its own, and a docstring."""

import ast
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "boxd"


@pytest.fixture(scope="module")
def classes():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    found = [node for node in nodes if isinstance(node, ast.ClassDef)]
    assert any(node.name == "ServerProcess" for node in found)
    return found


def test_no_two_classes_have_the_same_name(classes):
    counts = Counter(node.name for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_class_says_what_it_is(classes):
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_every_method_of_a_protocol_says_what_it_does(classes):
    protocols = [node for node in classes if any(ast.unparse(base) == "Protocol" for base in node.bases)]
    assert protocols
    undocumented = [
        f"{protocol.name}.{method.name}"
        for protocol in protocols
        for method in protocol.body
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef) and not ast.get_docstring(method)
    ]
    assert undocumented == []
