"""The one step, and what plans, sizes and stops it."""
