"""Policies: the ways to grow a tree."""
