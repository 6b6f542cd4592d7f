"""Lists what a release offers to programs, as facts that a later release can be held to.

Run as a file inside a release's checkout, it writes that release's snapshot:

    PYTHONPATH=.:comm:launch python PATH/TO/surface.py FOLDER

So it uses only what every release has: the public API, and `tests.service.job`.
"""

import argparse
import ast
import configparser
import contextlib
import dataclasses
import enum
import inspect
import json
import os
import pkgutil
import runpy
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch
from prometheus_client.parser import text_string_to_metric_families

import dsa_runtime
from dsa_runtime.config import KernelConfig
from tests.service.job import ROOT, TOPK, Job

PACKAGES = ("dsa_runtime", "dsa_comm", "dsa_launch")
EXPORTERS = ("dsa_runtime", "dsa_comm", "dsa_launch.testing")
ERRORS = "DSAError ArgumentError ConfigError UnavailableError KernelError GroupError"
PATHS = (
    *(f"dsa_runtime.errors:{name}" for name in ERRORS.split()),
    "dsa_runtime.config:KernelConfig",
    "dsa_runtime.reference:reference_topk",
    "dsa_runtime.client:IndexerSequence",
    "dsa_runtime.adapters.transformers:attach",
    "dsa_runtime.adapters.transformers:Attachment",
    "dsa_runtime.adapters.sglang.plugin:register",
    "dsa_runtime.adapters.vllm.plugin:register",
    "dsa_runtime.topk.library:LibraryBackend",
    "dsa_comm.transports.base:Transport",
)
FOREIGN_BASES = (ValueError, RuntimeError, Exception, enum.Enum, int, tuple, torch.nn.Module)
PROTOCOLS = ("__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__len__")
COMMANDS = ("dsa_runtime.serve", "dsa_launch serve", "dsa_launch check", "dsa_launch doctor")
SWITCH = ("1", "true", "yes", "y", "on", "0", "false", "no", "n", "off")
VARIABLES = {
    "SGLANG_DSA_TOPK_BROADCAST": SWITCH,
    "SGLANG_DSA_FUSE_TOPK": SWITCH,
    "SGLANG_DSA_TOPK_FLASHINFER_DETERMINISTIC": SWITCH,
    "SGLANG_DSA_TOPK_FLASHINFER_TIE_BREAK": ("none", "small", "large"),
}


def names():
    """Each public name and member: its kind or signature, and what else a program may rely on."""
    exported = [f"{m}:{name}" for m in EXPORTERS for name in pkgutil.resolve_name(m).__all__]
    facts = {}
    for path in (*exported, *PATHS):
        thing = pkgutil.resolve_name(path)
        if isinstance(thing, type):
            facts |= {f"{path}{suffix}": fact for suffix, fact in _class_facts(thing)}
        elif callable(thing):
            facts[f"{path}()"] = parameters(thing)
        else:
            facts[path] = type(thing).__name__
    return facts


def parameters(function):
    """A signature as it would be written, without annotations, as a list of its parts."""
    parts, kinds = [], inspect.Parameter
    for each in inspect.signature(function).parameters.values():
        if each.kind is kinds.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if each.kind is kinds.POSITIONAL_ONLY and "/" in parts:
            parts.remove("/")
        stars = {kinds.VAR_POSITIONAL: "*", kinds.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={each.default!r}"
        parts.append(f"{stars}{each.name}{default}")
        if each.kind is kinds.POSITIONAL_ONLY:
            parts.append("/")
    return parts


def _class_facts(kind):
    ours = [each for each in kind.__mro__ if each.__module__.partition(".")[0] in PACKAGES]
    for base in kind.__mro__[1:]:
        if base in FOREIGN_BASES or (base in ours and issubclass(base, Exception)):
            yield f" is a {base.__module__.partition('.')[0]}.{base.__name__}", True
    if issubclass(kind, enum.Enum):
        yield from ((f".{name}", each.value) for name, each in kind.__members__.items())
    elif any("__init__" in vars(each) or "__new__" in vars(each) for each in ours):
        yield "()", parameters(kind)
    if issubclass(kind, tuple):
        yield " unpacks as", list(kind._fields)
    if dataclasses.is_dataclass(kind):
        yield " is a dataclass, frozen", kind.__dataclass_params__.frozen
    if inspect.isabstract(kind):
        yield " leaves to a subclass", sorted(kind.__abstractmethods__)
    for name in sorted({name for each in ours for name in _members(each)}):
        member = inspect.getattr_static(kind, name, None)
        if name in PROTOCOLS:
            yield f".{name}", "method"
        if name.startswith("_") or name in getattr(kind, "__members__", ()):
            continue
        if isinstance(member, classmethod | staticmethod):
            yield f".{name}() on the class", parameters(getattr(kind, name))
        elif inspect.isfunction(member):
            yield f".{name}()", parameters(member)[1:]
        else:
            yield f".{name}", "attribute"


def _members(kind):
    """What a class defines or declares, and what its methods assign to `self`."""
    yield from (*vars(kind), *vars(kind).get("__annotations__", ()))
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def operators():
    """The schemas, in the form of `parameters`, and what each returns."""
    facts = {}
    for name in ("select_topk", "select_topk_into"):
        schema = str(getattr(torch.ops.dsa_runtime, name).default._schema)
        head, facts[f"dsa_runtime::{name} returns"] = schema.split(") -> ")
        facts[f"dsa_runtime::{name}()"] = head.partition("(")[2].split(", ")
    return facts


def flags():
    """Each command's flags. It runs the commands as far as `--help`."""
    facts = {}
    for command in COMMANDS:
        module, *words = command.split()
        with (
            mock.patch.object(sys, "argv", [module, *words, "--help"]),
            mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as helped,
            contextlib.suppress(SystemExit),
        ):
            runpy.run_module(module, run_name="__main__")
        for action in helped.call_args.args[0]._actions:
            takes = {None: "one value", 0: "no value"}.get(action.nargs, action.nargs)
            for flag in action.option_strings:
                facts[f"{command} {flag}"] = f"takes {takes}, default {action.default!r}"
                facts |= {f"{command} {flag} {choice}": True for choice in action.choices or ()}
    return facts


def variables():
    """What each value of each environment variable does. The API key is under `service`."""
    facts = {}
    with mock.patch.dict(os.environ, {"HOME": "/home/user"}, clear=True):
        plain = dataclasses.asdict(dsa_runtime.RuntimeConfig.from_environment())
        for name, values in VARIABLES.items():
            for value in values:
                with mock.patch.dict(os.environ, {name: value}):
                    config = dataclasses.asdict(dsa_runtime.RuntimeConfig.from_environment())
                facts[f"{name}={value}"] = {k: v for k, v in config.items() if v != plain[k]}
        for name in ("HOME", "XDG_CACHE_HOME", "DSA_RUNTIME_CACHE_DIR"):
            os.environ[name] = "/folder"
            facts[f"{name}=/folder"] = {"cache_dir": str(KernelConfig().cache_dir)}
        for engine in ("sglang", "vllm"):
            for value in ("", *SWITCH):
                os.environ["DSA_RUNTIME_PLUGIN"] = value
                facts[f"DSA_RUNTIME_PLUGIN={value} attaches to {engine}"] = _tries_to_attach(engine)
    return facts


def _tries_to_attach(engine):
    register = pkgutil.resolve_name(f"dsa_runtime.adapters.{engine}_plugin:register")
    hidden = [name for name in sys.modules if name.partition(".")[0] == engine]
    try:
        with mock.patch.dict(sys.modules, dict.fromkeys([engine, *hidden])):
            register()
    except (SystemExit, dsa_runtime.DSAError) as error:
        return f"cannot attach to {engine}" in str(error)
    return False


def packaging():
    """The entry points and the extras."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    facts = {group: text.strip() for group, text in setup["options.entry_points"].items()}
    return facts | {f"extra {name}": True for name in setup["options.extras_require"]}


def service():
    """What a real server answers on each route, its models' tensors, and its metrics."""
    key = {"Authorization": "Bearer secret"}
    facts, reads = {}, ["/v2", "/v2/health/live", "/v2/health/ready", "/metrics"]
    with Job(None, "--cache-tokens 4096", env={"DSA_RUNTIME_API_KEY": "secret"}) as job:
        with dsa_runtime.Client(job.wait_ready().url, api_key="secret") as client:
            client.topk(torch.ones(1, 4), None, 2)
            with client.sequence(2) as sequence:
                sequence.step(torch.ones(1, 128), torch.ones(1, 16, 128), torch.ones(1, 16))
        for model in ("topk", "indexer"):
            for path in (f"/v2/models/{model}", f"/v2/models/{model}/versions/1"):
                reads += [path, f"{path}/ready"]
                facts[f"POST {path}/infer {{}}"] = job.request(f"{path}/infer", {}, key).status
            metadata = job.request(f"/v2/models/{model}", None, key).json
            for side in ("inputs", "outputs"):
                for tensor in metadata[side]:
                    facts[f"{model} {side} {tensor['name']}"] = [
                        tensor["datatype"],
                        tensor["shape"],
                    ]
        for path in reads:
            statuses = (job.request(path, None, headers).status for headers in (key, None))
            facts[f"GET {path}"] = "{} with DSA_RUNTIME_API_KEY, {} without".format(*statuses)
        facts[f"POST {TOPK} without the key"] = job.request(TOPK, {}).status
        facts |= {f"extension {e}": True for e in job.request("/v2", None, key).json["extensions"]}
        families = text_string_to_metric_families(job.request("/metrics", None, key).body.decode())
    for family in families:
        if family.name.startswith("dsa_") and not family.name.endswith("_created"):
            facts[f"metric {family.name}"] = family.type
            labels = sorted({label for sample in family.samples for label in sample.labels})
            facts |= {f"metric {family.name} by {label}": True for label in labels}
    return facts


def recorded_indices():
    """What the snapshot's recording holds: causal rows of 6 tokens, 2 layers and k = 4."""
    scores = torch.stack([torch.arange(6.0), -torch.arange(6.0)]).repeat(6, 1)
    lengths = torch.arange(1, 7).repeat_interleave(2)
    return dsa_runtime.select_topk(scores, lengths, 4).view(6, 2, 4)


PARTS = (names, operators, flags, variables, packaging, service)

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for part in PARTS:
        lines = (f"{json.dumps(key)}: {json.dumps(fact)}" for key, fact in part().items())
        (folder / f"{part.__name__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    dsa_runtime.Recording(recorded_indices()).save(folder / "recording.safetensors")
