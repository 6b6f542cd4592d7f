"""Builds the API reference with pdoc, and fails on a docstring that is missing or out of date.

`make api` runs this. The argument is the folder for the HTML pages.
"""

import importlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pdoc
from pdoc.doc import Class, Doc, Function, Module

# The public names. An empty tuple stands for the module's own `__all__`.
PUBLIC = {
    "dsa_runtime": (),
    "dsa_runtime.adapters.megatron": (),
    "dsa_runtime.adapters.miles": ("install", "dsa_topk", "replay_array"),
    "dsa_runtime.adapters.recording": (),
    "dsa_runtime.adapters.sglang.recording": (),
    "dsa_runtime.adapters.transformers": (),
    "dsa_runtime.client": ("IndexerSequence",),
    "dsa_runtime.errors": (
        "ArgumentError",
        "ConfigError",
        "GroupError",
        "UnavailableError",
        "KernelError",
    ),
    "dsa_runtime.models.description": ("ModelDescription",),
    "dsa_runtime.models.families.registry": ("describe",),
    "dsa_runtime.recordings.comparison": ("Difference",),
    "dsa_runtime.reference": ("reference_topk",),
    "dsa_runtime.training": (),
    "dsa_comm": (),
    "dsa_launch.testing": (),
}


def load(public: Mapping[str, tuple[str, ...]]) -> dict[str, Module]:
    """pdoc's view of each module, limited to its public names."""
    modules = {}
    for name, members in public.items():
        module = importlib.import_module(name)
        module.__all__ = list(members or module.__all__)
        for member in module.__all__:
            setattr(module, member, getattr(module, member))  # fails if gone; loads if lazy
        modules[name] = Module(module)
    return modules


def find_problems(modules: Iterable[Module]) -> Iterator[str]:
    """Each missing docstring, and each member or argument that a docstring names but is gone."""
    docs = [doc for module in modules for doc in _public_docs(module)]
    classes = {doc.name: doc for doc in docs if isinstance(doc, Class)}
    for doc in docs:
        if not doc.docstring and _needs_docstring(doc):
            yield f"{doc.fullname} has no docstring"
        for owner, member in re.findall(r"`(\w+)\.(\w+)", doc.docstring):
            if owner in classes and member not in classes[owner].members:
                yield f"{doc.fullname} refers to {owner}.{member}, which does not exist"
        for path in re.findall(r"`(dsa_(?:runtime|comm|launch)(?:\.\w+)+)", doc.docstring):
            try:
                pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                yield f"{doc.fullname} refers to {path}, which does not exist"
        if section := re.search(r"^Args:\n((?:(?:    .*)?\n?)*)", doc.docstring, re.MULTILINE):
            parameters = inspect.signature(doc.obj).parameters
            listed = re.findall(r"^    ([\w*][\w*, ]*):", section[1], re.MULTILINE)
            for name in re.findall(r"\w+", " ".join(listed)):
                if name not in parameters:
                    yield f"{doc.fullname} describes the argument {name}, which it does not take"


def _public_docs(doc: Doc) -> Iterator[Doc]:
    yield doc
    for member in getattr(doc, "own_members", ()):
        if not member.name.startswith("_"):
            yield from _public_docs(member)


def _needs_docstring(doc: Doc) -> bool:
    """A field or a constant may instead be described by its class. A property has a source."""
    return isinstance(doc, Module | Class | Function) or bool(doc.source)


def main(folder: Path) -> int:
    modules = load(PUBLIC)
    pdoc.render.configure(docformat="google", show_source=False, search=False)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "index.html").write_text(pdoc.render.html_index(modules), encoding="utf-8")
    for name, module in modules.items():
        page = folder / f"{name.replace('.', '/')}.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(pdoc.render.html_module(module, modules), encoding="utf-8")
    problems = list(find_problems(modules.values()))
    print(*problems, f"wrote {folder / 'index.html'}; problems: {len(problems)}", sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
