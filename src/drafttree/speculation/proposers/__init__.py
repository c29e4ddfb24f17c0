"""Proposers: guesses that need no pass of a network."""
