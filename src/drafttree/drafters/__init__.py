"""Where guesses come from, and how a tree of them grows."""
