"""The command-line flags that fill a `RuntimeConfig`."""

import argparse
from typing import Any

from dsa_comm.bootstrap.job import world_size
from dsa_comm.transports.registry import transport_names
from dsa_runtime.config.rules import Registered, violations
from dsa_runtime.config.settings import RuntimeConfig, read_environment, refusal

# For each setting: its flags, type and help. argparse does not check the values; `rules` does, so
# that all mistakes are reported together.
FLAGS: dict[str, tuple[str, type, str]] = {
    "tp": ("--tp --tp-size", int, "tensor-parallel size"),
    "dp": ("--dp --dp-size", int, "number of data-parallel groups"),
    "backend": ("--dsa-topk-backend --backend", str, "native, torch, flashinfer or sgl-kernel"),
    "prefill_backend": ("--prefill-dsa-topk-backend", str, "a different backend for prefill"),
    "decode_backend": ("--decode-dsa-topk-backend", str, "a different backend for decode"),
    "speculative_backend": ("--speculative-dsa-topk-backend", str, "backend for draft steps"),
    "sync": ("--sync", str, "how ranks share the work: broadcast, sharded, replicated or auto"),
    "device": ("--device", str, "auto, cpu, cuda or cuda:N"),
    "topk": ("--topk", int, "the model's k; start-up fails if a backend does not support it"),
    "tie_break": ("--tie-break", str, "which position wins a tie by default: small or large"),
    "fuse_topk": ("--fuse-topk", bool, "select and map to cache slots in one kernel"),
    "flashinfer_deterministic": ("--flashinfer-deterministic", bool, "deterministic FlashInfer"),
    "flashinfer_tie_break": ("--flashinfer-tie-break", str, "none, small or large"),
    "allow_drift": ("--allow-drift", bool, "allow replicated with a nondeterministic backend"),
    "shared_page_table": ("--shared-page-table", bool, "all ranks pass the same page table"),
    "max_length": ("--max-length", int, "the longest row of any call; the ranks then send less"),
    "transport": ("--transport", str, "auto, or one of " + ", ".join(transport_names())),
    "timeout": ("--timeout", float, "seconds that a rank may keep its group waiting"),
    "check_calls": ("--check-calls", bool, "compare the ranks' calls before each collective"),
    "audit": ("--audit", bool, "keep a checksum of the results, to compare between ranks"),
    "audit_every": ("--audit-every", int, "compare the checksums every N calls; 0 is never"),
}


def add_runtime_arguments(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    """Add a flag for each setting. `defaults` override those of `RuntimeConfig`."""
    group = parser.add_argument_group("runtime")
    for setting, (flags, kind, text) in FLAGS.items():
        shown = defaults.get(setting, getattr(RuntimeConfig, setting))
        reading: dict[str, Any] = {"type": kind, "metavar": "NAME" if kind is str else "N"}
        group.add_argument(
            *flags.split(),
            dest=setting,
            default=defaults.get(setting),
            help=text if shown is None else f"{text} (default: {shown})",
            **({"action": argparse.BooleanOptionalAction} if kind is bool else reading),
        )


def runtime_config(flags: argparse.Namespace, backends: Registered) -> RuntimeConfig:
    """The config for these flags and the environment. A flag wins over a variable."""
    given = {name: value for name in FLAGS if (value := getattr(flags, name)) is not None}
    config, problems = read_environment(given)
    if problems:  # no runtime will start and run its checks, so report their findings here too
        raise refusal(problems + violations(config, backends, world_size()))
    return config
