"""The kernel that applies a front end's rotary position embedding."""
