"""Writes the grammar of a whole answer: its reasoning, then a document, calls or prose."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import llguidance  # noqa: F401  (A worker imports it with this module, before the job's time starts.)

from drafttree.errors import DrafttreeError
from drafttree.structure import Structure
from drafttree.text.forms.base import AnswerForm
from drafttree.text.forms.grammar_writer import GrammarWriter
from drafttree.text.forms.transcript import ArgumentTypes
from drafttree.text.schema.lark import compile_error, on_deep_stack


class Written(NamedTuple):
    source: str
    warnings: list[str]  # They name what the grammar leaves out.
    types: dict[str, ArgumentTypes]  # By tool, for the parser.


def write_grammar(structure: tuple[Any, ...], pickled_form: bytes, special: Mapping[str, int]) -> Written:
    """A grammar that llguidance accepts. This runs in a worker, which is sent only plain data.

    The arguments are the fields of a `Structure`, an `AnswerForm`, and the ids of the markers that are special tokens.
    """
    form: AnswerForm = pickle.loads(pickled_form)

    def write(check_each: bool) -> Written:
        writer = GrammarWriter(Structure(*structure), special, check_each)
        return Written(writer.lark.source(form.calls.answer_rule(writer, form)), writer.warnings, writer.types)

    def write_checked() -> Written:
        written = write(check_each=False)
        if compile_error(written.source):  # Finding the schema that is to blame takes longer.
            written = write(check_each=True)
            if reason := compile_error(written.source):
                raise DrafttreeError(f"The schemas cannot be enforced together ({reason}); send fewer or simpler ones.")
        return written

    return on_deep_stack(write_checked)
