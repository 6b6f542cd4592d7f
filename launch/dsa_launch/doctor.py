"""`python -m dsa_launch doctor`: what this machine can run, and why not the rest."""

import argparse
import platform
from importlib import metadata

import torch

from dsa_comm.transports.base import why_no_gpu
from dsa_comm.transports.process_group import why_no_nccl
from dsa_comm.transports.registry import transport_class, transport_names
from dsa_runtime import DSAError, RuntimeConfig, __version__, available_backends
from dsa_runtime.adapters.survey import installed_engines, survey
from dsa_runtime.config.plugin import plugin_switched_on
from dsa_runtime.config.settings import VARIABLES

_OPTIONAL = (
    *("cuda-bindings", "cupy-cuda12x", "cupy-cuda13x", "flashinfer-python", "sglang-kernel"),
    *("sgl-kernel", "sglang", "vllm", "transformers"),
)


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="python -m dsa_launch doctor",
        description="Print the versions, devices, backends and transports, and why any is unusable."
        " For SGLang and vLLM, print which of the plug-in's patches fit."
        " Exits 1 if a variable is misspelt or the default backend cannot run.",
    ).parse_args(argv)
    _print("versions", _versions())
    _print("devices", _devices())
    try:
        config = RuntimeConfig.from_environment()
        settings = {name: str(getattr(config, name)) for name, _ in VARIABLES.values()}
        settings["plug-ins"] = "on" if plugin_switched_on() else "off"
    except DSAError as error:
        settings = {"refused": str(error)}
    _print("settings from the environment", settings)
    backends = available_backends()
    _print("backends", {name: _usability(reason) for name, reason in backends.items()})
    _print("transports", _transports())
    for engine in installed_engines():
        _print(f"the plug-in in {engine}", survey(engine))
    return int("refused" in settings or backends["native"] is not None)


def _print(heading: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows)) + 2
    lines = (f"  {name:{width}}{text}" for name, text in rows.items())
    print(heading, *lines, sep="\n", flush=True)


def _usability(reason: str | None) -> str:
    return "usable" if reason is None else f"not usable: {reason}"


def _versions() -> dict[str, str]:
    versions = {
        "dsa-runtime": __version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
    }
    if why_no_nccl() is None:
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    for name in _OPTIONAL:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


def _devices() -> dict[str, str]:
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if reason := why_no_gpu():
        return {**devices, "cuda": _usability(reason)}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        devices[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}"
    return devices


def _transports() -> dict[str, str]:
    variants = (transport_class(name).availability() for name in reversed(transport_names()))
    return {label: _usability(reason) for each in variants for label, reason in each.items()}
