"""Logit processing, coupled noise and the rules of verification."""
