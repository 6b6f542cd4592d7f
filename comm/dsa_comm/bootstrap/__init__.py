"""Joining a job, finding a group's members, and the channel on which they agree."""
