"""The forms in which models write tool calls and reasoning.

A `CallForm` (`base`) is one strategy with three parts: it writes a grammar with a `GrammarWriter`, reads an answer into
a `Transcript`, and renders earlier calls. Each family has a module. `detection` tells which one a checkpoint uses.
"""
