"""What Triton's and MLServer's clients ask about the models: configuration, index, statistics."""

from collections.abc import Iterable
from typing import Any

from dsa_runtime.protocol.messages import Signature
from dsa_runtime.service.metrics import Metrics


def configuration(signature: Signature) -> dict[str, Any]:
    """The metadata in Triton's format. `max_batch_size` 0 says that shapes are given in full."""
    metadata = signature.metadata()

    def triton_form(tensor: dict[str, Any]) -> dict[str, Any]:
        datatype = f"TYPE_{tensor['datatype']}"
        return {"name": tensor["name"], "data_type": datatype, "dims": tensor["shape"]}

    return {
        "name": signature.name,
        "platform": metadata["platform"],
        "backend": metadata["platform"],
        "max_batch_size": 0,
        "input": [
            {**triton_form(tensor), "optional": tensor["name"] not in signature.required}
            for tensor in metadata["inputs"]
        ],
        "output": [triton_form(tensor) for tensor in metadata["outputs"]],
        **({"sequence_batching": {}} if "sequence_id" in signature.parameters else {}),
    }


def index(names: Iterable[str], why_not_ready: str | None) -> list[dict[str, str]]:
    state = "READY" if why_not_ready is None else "UNAVAILABLE"
    return [
        {"name": name, "version": "1", "state": state, "reason": why_not_ready or ""}
        for name in names
    ]


def statistics(names: Iterable[str], metrics: Metrics) -> dict[str, Any]:
    """The part of Triton's statistics that our metrics can supply."""

    def of(name: str) -> dict[str, Any]:
        count, seconds, batches = (
            metrics.registry.get_sample_value(f"dsa_{sample}", {"model": name}) or 0
            for sample in ("request_seconds_count", "request_seconds_sum", "batch_size_count")
        )
        return {
            "name": name,
            "version": "1",
            "inference_count": int(count),
            "execution_count": int(batches),
            "inference_stats": {"success": {"count": int(count), "ns": int(seconds * 1e9)}},
        }

    return {"model_stats": [of(name) for name in names]}
