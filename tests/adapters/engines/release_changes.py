"""`make engine-changes`: what changed between two releases, in the code that a plug-in touches.

Both releases are read as text, so neither has to import.
"""

import argparse
import ast
import difflib
from pathlib import Path

from dsa_runtime.adapters.survey import FEATURES


def source_of(folder, target):
    """The statement that defines or imports `target` in the release in `folder`, or None."""
    module, _, names = target.partition(":")
    path = Path(folder, *module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    if not path.exists():
        return None
    node = ast.parse(text := path.read_text())
    for name in names.split("."):
        if isinstance(node, ast.Module | ast.ClassDef):
            node = next((each for each in ast.walk(node) if name in names_bound(each)), None)
    if isinstance(node, ast.ImportFrom):  # follow it, since the code is in the other module
        first, dot, rest = names.partition(".")
        imported = next(each.name for each in node.names if (each.asname or each.name) == first)
        whole_module = dot and source_of(folder, f"{node.module}.{imported}:{rest}")
        return whole_module or source_of(folder, f"{node.module}:{imported}{dot}{rest}")
    return node and ast.get_source_segment(text, node, padded=True)


def names_bound(node):
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.ImportFrom):
        return [each.asname or each.name for each in node.names]
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    return [each.id for each in targets if isinstance(each, ast.Name)]


def changes(engine, old, new):
    """For each target whose text differs, its features, and the difference."""
    users = {}
    for feature in FEATURES[engine]:
        for target in (*(patch.target for patch in feature.patches), *feature.uses):
            users.setdefault(target, []).append(feature.name)
    for target, names in users.items():
        before, after = ((source_of(each, target) or "").splitlines() for each in (old, new))
        if before != after:
            lines = difflib.unified_diff(before, after, str(old), str(new), lineterm="")
            yield f"{target} ({', '.join(names)})", "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=FEATURES)
    parser.add_argument("old", type=Path, help="a folder that the older release is installed in")
    parser.add_argument("new", type=Path)
    arguments = parser.parse_args()
    for folder in (arguments.old, arguments.new):
        if not (folder / arguments.engine).is_dir():
            parser.error(f"{folder} has no {arguments.engine}")
    found = dict(changes(arguments.engine, arguments.old, arguments.new))
    for title, difference in found.items():
        print(f"== {title}\n{difference}\n")
    print(f"{len(found)} changed:", *found, sep="\n  ")


if __name__ == "__main__":
    main()
