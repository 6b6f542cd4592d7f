"""Cuts a batch into chunks on the device, when its scores might not fit the scratch buffer."""
