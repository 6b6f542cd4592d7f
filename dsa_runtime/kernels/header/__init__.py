"""The kernel that writes the header of a rank's part, where no other kernel can do that."""
