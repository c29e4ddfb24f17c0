"""Jobs that prepare drafters from a target's own text."""
