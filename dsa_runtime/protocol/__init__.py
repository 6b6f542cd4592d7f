"""The wire format that the service and `Client` share: the Open Inference Protocol."""
