"""The package's folders form layers, and its files import each other in no circle."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "metafun_jax"
# A folder may import from those before it, and from the files beside `__init__.py`.
ORDER = [
    "plots",
    "config",
    "core",
    "layers",
    "models",
    "data",
    "runs",
    "predictor",
    "evaluation",
    "training",
    "studies",
    "cli",
]


def imports_of(package):
    """For each module, the others that it imports anywhere, even in a function or for types."""
    paths = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for alias in node.names:
                    name = f"{node.module}.{alias.name}"
                    yield name if name in paths else node.module

    return {module: paths.keys() & imported(path) for module, path in paths.items()}


def upward_imports(imports):
    def rank(module):
        folder = module.split(".")[1]
        return ORDER.index(folder) if folder in ORDER else -1

    # The top `__init__.py` and `__main__.py` are the ways in, so they stand above every folder.
    return sorted(
        (module, other)
        for module, others in imports.items()
        for other in others
        if "." in module and "." in other and not module.endswith("__main__")
        if rank(other) > rank(module)
    )


def test_folders_import_only_from_those_before_them():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)
    assert upward_imports(imports_of(PACKAGE)) == []


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(imports_of(PACKAGE)).prepare()  # It raises, and names the circle.


def test_an_import_inside_a_function_is_found(tmp_path):
    sources = {"core": "def late():\n    from toy.data import a", "data": "import toy.core.a"}
    for folder, source in sources.items():
        (tmp_path / "toy" / folder).mkdir(parents=True)
        (tmp_path / "toy" / folder / "a.py").write_text(source)
    imports = imports_of(tmp_path / "toy")
    assert upward_imports(imports) == [("toy.core.a", "toy.data.a")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()
