"""What models remember of sequences: paged keys and values, cached prefixes, windows and recurrent states."""
