"""Kernels for the layers of a front end that would take many launches in torch."""
