"""The service's own settings, and their command-line flags."""

import argparse
from dataclasses import dataclass, field, fields
from typing import Any

from dsa_runtime.cache.arithmetic import ARITHMETICS, SCALE_FORMATS
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.config.limits import MAX_COLUMNS, MAX_K
from dsa_runtime.config.spelling import canonical
from dsa_runtime.errors import ConfigError

MIB = 1 << 20


def _number(default: int, text: str, least: int = 1, most: int = 2**31 - 1) -> int:
    flag = {"help": text, "type": int, "metavar": "N"}
    return field(default=default, metadata={"flag": flag, "range": (least, most)})


def _text(default: str | None, text: str, **argparse_options: object) -> Any:
    return field(default=default, metadata={"flag": {"help": text, **argparse_options}})


@dataclass(frozen=True)
class ServiceConfig:
    """Where the service listens, and its limits. Each field but `api_key` has a flag."""

    api_key: str | None = field(default=None, repr=False)
    host: str = _text("127.0.0.1", "address to listen on")
    port: int = _number(8000, "HTTP port; 0 takes a free one", 0, 65535)
    arithmetic: str | None = _text(
        None,
        "quantise the indexer's keys and queries as an engine does, with its rotation if any",
        type=canonical,
        choices=[name for name, each in ARITHMETICS.items() if each.key_format == "fp8"],
    )
    scale_format: str | None = _text(
        None,
        "without --arithmetic, the FP8 scales: float32 (the default), or ue8m0 for powers of two",
        type=str.lower,
        choices=SCALE_FORMATS,
    )
    max_body_mb: int = _number(1024, "largest request body once decompressed, in MiB")
    max_json_mb: int = _number(256, "largest JSON part of a body, in MiB")
    max_indices: int = _number(1 << 25, "most indices in one response")
    max_queued_mb: int = _number(4096, "host memory that all open requests may hold, in MiB")
    client_timeout: int = _number(30, "seconds that a client gets for headers, and for 256 KiB")
    batch_rows: int = _number(64, "most rows in a batch of waiting requests", 1, 1024)
    graph_k: int = _number(2048, "the k that CUDA graphs are captured for; 0 for none", 0, MAX_K)
    graph_columns: int = _number(1 << 18, "longest row that a CUDA graph takes", 1, MAX_COLUMNS)
    cache_tokens: int = _number(1 << 23, "keys in each data-parallel group's cache", 64, 1 << 30)
    max_sequences: int = _number(4096, "most open sequences, over all data-parallel groups")
    sequence_timeout: int = _number(600, "seconds after which an idle sequence expires")

    def __post_init__(self) -> None:
        problems = []
        for name, (least, most) in _RANGES.items():
            if not least <= (value := getattr(self, name)) <= most:
                problems.append(f"{flag_name(name)} must be from {least} to {most}, got {value}")
        if self.arithmetic and self.scale_format:
            problems.append("--arithmetic implies a --scale-format; pass only one of the two")
        if not self.host.strip():
            problems.append("--host is empty; pass 0.0.0.0 to listen on every interface")
        if problems:
            raise ConfigError("; ".join(problems))

    @property
    def cache_pages(self) -> int:
        return pages_for(self.cache_tokens)

    @property
    def graph_rows(self) -> tuple[int, ...]:
        """The batch sizes that get a CUDA graph: powers of four, and the largest batch."""
        smaller = (rows for rows in (1, 4, 16, 64, 256) if rows < self.batch_rows)
        return (*smaller, self.batch_rows)


_FLAGS = [setting for setting in fields(ServiceConfig) if setting.metadata]
_RANGES = {each.name: each.metadata["range"] for each in _FLAGS if "range" in each.metadata}


def add_service_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("service")
    for setting in _FLAGS:
        flag = setting.metadata["flag"]
        if setting.default is not None:
            flag = {**flag, "help": flag["help"] + " (default: %(default)s)"}
        group.add_argument(flag_name(setting.name), default=setting.default, **flag)


def service_config(flags: argparse.Namespace, api_key: str | None) -> ServiceConfig:
    return ServiceConfig(api_key, **{each.name: getattr(flags, each.name) for each in _FLAGS})


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")
