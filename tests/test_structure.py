"""What keeps the code open to new models."""

import ast
import graphlib

import grimp

from hvd_detect.models.registry import SPECS
from tests.launching import ROOT


def test_no_file_imports_another_in_a_circle():
    """Imports within functions, and those for type checking, count too."""
    graph = grimp.build_graph("hvd_detect", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["hvd_detect.train"]
    # This raises an error that names the circle.
    graphlib.TopologicalSorter(imports).prepare()


def test_only_models_and_od_api_ask_for_a_models_type():
    found = []
    for path in (ROOT / "hvd_detect").rglob("*.py"):
        if path.relative_to(ROOT).parts[1] in ("models", "od_api"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare | ast.MatchValue):
                parts = [ast.unparse(part) for part in ast.walk(node)]
                names_one = any(repr(name) in parts for name in SPECS)
                if names_one and any(part.endswith((".type", "'model.type'")) for part in parts):
                    found.append(f"{path}:{node.lineno}")
    assert found == []
