"""The service's own settings, and their flags."""

import argparse
from dataclasses import dataclass, field, fields

from dsa_runtime.cache.arithmetic import SCALE_FORMATS
from dsa_runtime.cache.key_format import pages_for
from dsa_runtime.config.limits import MAX_COLUMNS, MAX_K
from dsa_runtime.errors import ConfigError

MIB = 1 << 20


def _flag(default: int, text: str, least: int = 1, most: int = 2**31 - 1) -> int:
    return field(default=default, metadata={"help": text, "least": least, "most": most})


@dataclass(frozen=True)
class ServiceConfig:
    """Where the service listens, and its limits. Each integer field is a flag of the same name."""

    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    scale_format: str = "float32"
    port: int = _flag(8000, "HTTP port; 0 takes a free one", 0, 65535)
    max_body_mb: int = _flag(1024, "largest request body once decompressed, in MiB")
    max_json_mb: int = _flag(256, "largest JSON part of a body, in MiB")
    max_indices: int = _flag(1 << 25, "largest answer, as rows times k")
    max_queued_mb: int = _flag(4096, "memory that all open requests may hold, in MiB")
    client_timeout: int = _flag(30, "seconds for a request's header, and for each 256 KiB of data")
    busy_poll_us: int = _flag(1000, "accepted for older scripts; it has no effect", 0, 10**6)
    batch_rows: int = _flag(64, "most rows that waiting requests are batched into", 1, 1024)
    graph_k: int = _flag(2048, "k of the CUDA graphs; 0 captures none", 0, MAX_K)
    graph_columns: int = _flag(1 << 18, "longest row that a CUDA graph takes", 1, MAX_COLUMNS)
    cache_tokens: int = _flag(1 << 23, "keys that each group's indexer cache holds", 64, 1 << 30)
    max_sequences: int = _flag(4096, "open sequences, over all groups")
    sequence_timeout: int = _flag(600, "seconds after which an idle sequence expires")

    def __post_init__(self) -> None:
        problems = [
            f"{flag_name(setting.name)} must be from {setting.metadata['least']} to "
            f"{setting.metadata['most']}, got {value}"
            for setting in fields(self)
            if setting.metadata
            and not setting.metadata["least"]
            <= (value := getattr(self, setting.name))
            <= setting.metadata["most"]
        ]
        if not self.host.strip():
            problems.append("--host is empty; pass 0.0.0.0 to listen on every interface")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            problems.append("DSA_RUNTIME_API_KEY must be printable ASCII, to fit in an HTTP header")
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


def add_service_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("service")
    group.add_argument(
        "--host", default=ServiceConfig.host, help="address to listen on (default: %(default)s)"
    )
    group.add_argument(
        "--scale-format",
        type=str.lower,
        choices=SCALE_FORMATS,
        default=ServiceConfig.scale_format,
        help="the indexer's FP8 scales: float32 as in SGLang (the default), or ue8m0 as in vLLM",
    )
    for setting in fields(ServiceConfig):
        if setting.metadata:
            group.add_argument(
                flag_name(setting.name),
                type=int,
                default=setting.default,
                metavar="N",
                help=setting.metadata["help"] + " (default: %(default)s)",
            )


def service_config(flags: argparse.Namespace, api_key: str | None) -> ServiceConfig:
    numbers = {s.name: getattr(flags, s.name) for s in fields(ServiceConfig) if s.metadata}
    return ServiceConfig(flags.host, api_key, flags.scale_format, **numbers)


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")
