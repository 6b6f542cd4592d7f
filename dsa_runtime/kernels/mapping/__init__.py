"""The kernel that turns selected positions into cache slots or offsets."""
