"""The layout: imports run one way."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "dsa_runtime", ROOT / "comm/dsa_comm", ROOT / "launch/dsa_launch"]
# For each package, its parts. A part may import from those on earlier lines, and from itself.
LAYERS = {
    "": ["dsa_comm", "dsa_runtime", "dsa_launch"],
    "dsa_runtime": [
        "errors version",
        "arguments files tracing",
        "config reference",
        "jit protocol reuse",
        "kernels",
        "topk",
        "cache sync",
        "recordings",
        "indexer",
        "auto",
        "runtime",
        "indexing",
        "models",
        "training",
        "adapters client service",
        "serve",
    ],
    "dsa_runtime.kernels": [
        "common",
        "topk scoring quantise front_end mapping packing blocks header",
        "chunks expansion merge division bf16_scoring elias_fano attention_splits",
    ],
    "dsa_runtime.adapters": [
        "finding",
        "engines trainers",
        "recording",
        "megatron miles sglang transformers vllm",
        "survey",
    ],
}
# Two packages each have their own: dsa_runtime, and dsa_comm or dsa_launch.
PUBLIC_TWICE = {"PeerError": 2, "DivergenceError": 2, "Plan": 2}


def project_imports():
    """Each module's imports from the project, those inside functions too."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for package in PACKAGES
        for path in package.rglob("*.py")
    }
    files = {module.removesuffix(".__init__"): path for module, path in files.items()}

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


IMPORTS = project_imports()


def part(module, package):
    """The part of `package` that `module` is in; None if it is not below `package`."""
    prefix = f"{package}." if package else ""
    return module.removeprefix(prefix).split(".")[0] if module.startswith(prefix) else None


def imports_between_parts(package):
    for module, targets in IMPORTS.items():
        for target in targets:
            user, used = part(module, package), part(target, package)
            if user and used and user != used:
                yield user, used, f"{module} imports {target}"


@pytest.mark.parametrize("package", LAYERS)
def test_a_part_imports_only_from_lower_layers(package):
    height = {name: i for i, line in enumerate(LAYERS[package]) for name in line.split()}
    assert {part(module, package) for module in IMPORTS} - {None} == set(height)
    pairs = imports_between_parts(package)
    assert not [text for user, used, text in pairs if height[used] >= height[user]]


@pytest.mark.parametrize("package", sorted({name.rpartition(".")[0] for name in IMPORTS}))
def test_no_cycle_among_the_parts_of_any_package(package):
    graph = TopologicalSorter()
    for user, used, _ in imports_between_parts(package):
        graph.add(user, used)
    order = list(graph.static_order())
    assert len(order) == len(set(order))


def test_no_cycle_among_modules():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)


def test_no_class_name_is_defined_twice():
    trees = (ast.parse(path.read_text()) for package in PACKAGES for path in package.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert {name: count for name, count in counts.items() if count > 1} == PUBLIC_TWICE
