"""Sizes trees, from what passes cost and how often guesses are accepted."""
