"""The kernels that expand selected pooled keys into token indices, and map those."""
