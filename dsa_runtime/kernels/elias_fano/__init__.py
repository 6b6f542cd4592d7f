"""The kernels that compress rows of ascending positions for a collective, and restore them."""
