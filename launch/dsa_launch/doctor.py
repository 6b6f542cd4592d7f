"""`python -m dsa_launch doctor`: what this machine can run, and why not the rest."""

import argparse
import platform
from importlib import metadata

import torch

from dsa_comm.transports.base import gpu_obstacle
from dsa_comm.transports.process_group import nccl_obstacle
from dsa_comm.transports.registry import transport_class, transport_names
from dsa_runtime import DSAError, RuntimeConfig, __version__, available_backends
from dsa_runtime.config.plugin import plugin_switched_on
from dsa_runtime.config.settings import VARIABLES

_OPTIONAL = (
    *("cupy-cuda12x", "cupy-cuda13x", "flashinfer-python", "sglang-kernel", "sgl-kernel"),
    *("sglang", "vllm", "transformers"),
)


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="python -m dsa_launch doctor",
        description="Print the versions, devices, backends and transports, and why any is unusable."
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
    _print("backends", {name: _verdict(reason) for name, reason in backends.items()})
    _print("transports", _transports())
    return int("refused" in settings or backends["native"] is not None)


def _print(heading: str, rows: dict[str, str]) -> None:
    width = max(map(len, rows)) + 2
    lines = (f"  {name:{width}}{text}" for name, text in rows.items())
    print(heading, *lines, sep="\n", flush=True)


def _verdict(obstacle: str | None) -> str:
    return "usable" if obstacle is None else f"not usable: {obstacle}"


def _versions() -> dict[str, str]:
    versions = {
        "dsa-runtime": __version__,
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
    }
    if nccl_obstacle() is None:
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    for name in _OPTIONAL:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


def _devices() -> dict[str, str]:
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if obstacle := gpu_obstacle():
        return {**devices, "cuda": _verdict(obstacle)}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        devices[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}"
    return devices


def _transports() -> dict[str, str]:
    surveys = (transport_class(name).survey() for name in reversed(transport_names()))
    return {label: _verdict(obstacle) for survey in surveys for label, obstacle in survey.items()}
