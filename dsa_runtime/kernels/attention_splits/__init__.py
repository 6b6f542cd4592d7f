"""The kernel that merges the results of attention over the splits of a row's keys."""
