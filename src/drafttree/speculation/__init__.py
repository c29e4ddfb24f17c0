"""Everything about guessing: where guesses come from, how a tree grows, and how large it should be."""
