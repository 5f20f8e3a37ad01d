"""Judging a policy before it serves: by simulation, or on another policy's log."""
