"""What models remember of sequences: paged keys and values, cached prefixes and recurrent states."""
