"""The command-line flags that fill a `RuntimeConfig`."""

import argparse
from typing import Any

from dsa_comm.bootstrap.job import world_size
from dsa_comm.transports.registry import transport_names
from dsa_runtime.config.rules import Registered, violations
from dsa_runtime.config.settings import RuntimeConfig, read_environment, refusal

# setting: flags, type, help. Values are judged by the rules, so that all mistakes show at once.
FLAGS: dict[str, tuple[str, type, str]] = {
    "tp": ("--tp --tp-size", int, "tensor-parallel size"),
    "dp": ("--dp --dp-size", int, "number of data-parallel groups"),
    "backend": ("--dsa-topk-backend --backend", str, "native, torch, flashinfer or sgl-kernel"),
    "prefill_backend": ("--prefill-dsa-topk-backend", str, "another backend for prefill"),
    "decode_backend": ("--decode-dsa-topk-backend", str, "another backend for decode"),
    "speculative_backend": ("--speculative-dsa-topk-backend", str, "another for draft steps"),
    "sync": ("--sync", str, "broadcast, sharded or replicated"),
    "device": ("--device", str, "auto, cpu, cuda or cuda:N"),
    "topk": ("--topk", int, "the model's k, to refuse at start-up a backend that lacks it"),
    "tie_break": ("--tie-break", str, "small or large, for calls that name none"),
    "fuse_topk": ("--fuse-topk", bool, "select and map in one kernel"),
    "flashinfer_deterministic": ("--flashinfer-deterministic", bool, "FlashInfer repeats bytes"),
    "flashinfer_tie_break": ("--flashinfer-tie-break", str, "none, small or large"),
    "allow_drift": ("--allow-drift", bool, "only warn if replicated ranks may disagree"),
    "shared_page_table": ("--shared-page-table", bool, "a group's ranks have one page table"),
    "transport": ("--transport", str, "auto, or one of " + ", ".join(transport_names())),
    "timeout": ("--timeout", float, "seconds that a rank may keep its group waiting"),
    "check_calls": ("--check-calls", bool, "compare the ranks' calls before each collective"),
    "audit": ("--audit", bool, "keep a digest of the results on the device"),
    "audit_every": ("--audit-every", int, "compare digests after this many calls; 0 is never"),
}


def add_runtime_arguments(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    """Add a flag for each setting. `defaults` are this program's, where they are not ours."""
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
    """The config for these flags and the environment. A flag wins."""
    given = {name: value for name in FLAGS if (value := getattr(flags, name)) is not None}
    config, problems = read_environment(given)
    if problems:  # no runtime will start and apply the rules, so say now what they would find
        raise refusal(problems + violations(config, backends, world_size()))
    return config
