"""Translates JSON schemas into llguidance's Lark syntax.

llguidance's own translation fixes the order of keys, and lacks some spellings of strings and numbers. A model that
wants another spelling is then pushed into a wrong value. Ours forbids only what is invalid, long runs of whitespace,
and keys that the schema never mentions.

`keywords` checks a schema, `shapes` and `scalars` work out which values it allows, and `rules` writes the grammar.
A `Syntax` says how values are spelled, as some models write the arguments of a call in another language than JSON.
"""
