"""Readers of checkpoints and of users' files."""
