"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each may import from those on earlier lines. Names without a prefix are dsa_runtime's.
LAYERS = [
    "dsa_comm errors spelling version reference",
    "config",
    "kernels",
    "topk",
    "rules",
    "flags sync",
    "runtime",
    "indexer",
    "adapters service",
    "client serve",
    "dsa_runtime",
    "dsa_launch",
]
HEIGHT = {name: height for height, line in enumerate(LAYERS) for name in line.split()}


def project_imports():
    """Each module's imports from the project, those inside functions too."""
    files = {
        ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): path
        for folder in (ROOT, ROOT / "comm", ROOT / "launch")
        for path in folder.glob("dsa_*/**/*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for alias in node.names:
                    member = f"{node.module}.{alias.name}"
                    yield member if member in files else node.module

    return {module: set(imported(path)) & set(files) for module, path in files.items()}


def part(module):
    return module.removeprefix("dsa_runtime.").split(".")[0]


def test_a_part_imports_only_from_lower_layers():
    imports = project_imports()
    assert {part(module) for module in imports} == set(HEIGHT)
    upward = [
        f"{module} imports {target}"
        for module, targets in imports.items()
        for target in targets
        if part(target) != part(module) and HEIGHT[part(target)] >= HEIGHT[part(module)]
    ]
    assert not upward


def test_no_cycle_among_modules():
    imports = project_imports()
    assert set(TopologicalSorter(imports).static_order()) == set(imports)
