"""What most forms share: an answer is reasoning, then content, then calls that start with an opener."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from drafttree.events import Reasoning, Text
from drafttree.text.forms.grammar_writer import GrammarWriter
from drafttree.text.forms.reader import Malformed, Reading
from drafttree.text.forms.reasoning import ReasoningForm, Thinking
from drafttree.text.forms.transcript import Transcript
from drafttree.text.schema.lark import either

Call = tuple[str, Any]  # A name, and arguments: an object, or a text that could not be parsed as one.


class AnswerForm(NamedTuple):
    """How one answer is laid out, and where in that layout its prompt stops."""

    calls: "CallForm"
    reasoning: ReasoningForm | None = None
    thinking: Thinking = "no"
    written: str = ""  # What the prompt holds of the answer, after the opener of any reasoning that has begun.


@dataclass(frozen=True)
class CallForm:
    """Each call stands between the opener and the closer. A subclass describes what is inside."""

    opener: str
    closer: str = ""
    joint: str = ""  # What may stand between two calls.

    inner_markers: ClassVar[tuple[str, ...]] = ()
    is_parallel: ClassVar[bool] = True  # Whether a turn can hold several calls.
    has_preface: ClassVar[bool] = True  # Whether the family's templates can show content before a call.

    @property
    def markers(self) -> tuple[str, ...]:
        """The parts that a tokenizer may hold as special tokens."""
        return tuple(filter(None, (self.opener, self.closer, *self.inner_markers)))

    @property
    def message_markers(self) -> tuple[str, ...]:
        """Those that stay tokens in the text of an assistant's message."""
        return self.markers

    def shown_markers(self, has_tools: bool) -> tuple[str, ...]:
        """Those that `read_answer` needs to see in the text."""
        return self.markers if has_tools else ()

    def after_prompt(self, reasoning: ReasoningForm | None, ending: str) -> AnswerForm:
        """The answer to a prompt that ends like this."""
        return AnswerForm(self, reasoning, reasoning.thinking_after(ending) if reasoning else "no")

    def after_prefill(self, reasoning: ReasoningForm | None, text: str, in_reasoning: bool) -> AnswerForm:
        """The answer that goes on from a text, which starts in the reasoning or in the content."""
        return AnswerForm(self, reasoning, "has begun" if in_reasoning else "no", text)

    # Rendering

    def write(self, calls: Sequence[Call]) -> str:
        return self.joint.join(self.opener + self.write_call(*call) + self.closer for call in calls)

    def write_call(self, name: str, arguments: Any) -> str:
        raise NotImplementedError

    # Grammar

    def answer_rule(self, writer: GrammarWriter, form: AnswerForm) -> str:
        answer = writer.lark.rule(self.after_reasoning_rule(writer))
        if not form.reasoning or form.thinking == "no":
            return answer
        thought = rf"{writer.until('thought', form.reasoning.closer)} /[ \n]{{1,2}}/?"
        if form.thinking == "may":
            thought = rf'("\n"? {writer.literal(form.reasoning.opener)} {thought})?'
        return f"{thought} {answer}"

    def after_reasoning_rule(self, writer: GrammarWriter) -> str:
        structure = writer.structure
        if not structure.callable:
            return writer.document()
        call = writer.lark.rule(either(self.call_rule(writer, name) for name in structure.callable))
        # The answer may end in line breaks. Otherwise a model that starts a new line would be forced into another call.
        calls = rf"{self.calls_rule(writer, call)} /\n{{1,2}}/?"
        if structure.must_call:
            return f"{writer.literal(self.opener)} {calls}"
        if structure.schema is not None:
            return either([f"{writer.literal(self.opener)} {calls}", writer.document()])
        return f"{writer.until('preface', self.opener)} {calls} | PREFACE?"

    def calls_rule(self, writer: GrammarWriter, call: str) -> str:
        """What follows the first opener."""
        closed = f"{call} {writer.literal(self.closer)}"
        joint = f"({writer.literal(self.joint)})?" if self.joint else ""
        more = f"({joint} {writer.literal(self.opener)} {closed})*" if writer.structure.parallel else ""
        return f"{closed} {more}"

    def call_rule(self, writer: GrammarWriter, name: str) -> str:
        raise NotImplementedError

    # Parsing

    def read_answer(self, out: Transcript, form: AnswerForm) -> Reading[None]:
        reader, reasoning = out.reader, form.reasoning
        reasons = form.thinking == "has begun"
        if reasoning and form.thinking == "may":
            out.is_undecided = True
            yield from reader.space()
            reasons = bool((yield from reader.take(reasoning.opener)))
            if not reasons:
                reader.rewind(0)
        if reasoning and reasons:
            yield from reader.space()
            if not (yield from out.prose(Reasoning, reasoning.closer)):
                return
            yield from reader.expect(reasoning.closer)
            yield from reader.space()
        if out.tools:
            yield from self.read_after_reasoning(out)
            yield from reader.space()
            if (yield from reader.peek()):
                raise Malformed
        else:
            yield from out.prose(Text)

    def read_after_reasoning(self, out: Transcript) -> Reading[None]:
        yield from out.prose(Text, self.opener)
        while (yield from out.reader.take(self.opener)):
            yield from out.reader.space()
            yield from self.read_calls(out)
            yield from out.reader.space()

    def read_calls(self, out: Transcript) -> Reading[None]:
        """Reads from an opener to its closer."""
        yield from self.read_call(out)
        if self.closer:
            yield from out.reader.space()
            yield from out.reader.expect(self.closer)
        out.end_call()

    def read_call(self, out: Transcript) -> Reading[None]:
        raise NotImplementedError


@dataclass(frozen=True)
class ListedCalls(CallForm):
    """All calls stand in one list, `[a, b]`, between the opener and the closer."""

    lead: str = ""  # Space before the list.

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.opener}{self.lead}[{', '.join(self.write_call(*call) for call in calls)}]{self.closer}"

    def calls_rule(self, writer: GrammarWriter, call: str) -> str:
        more = f"(COMMA {call})*" if writer.structure.parallel else ""
        return f"{writer.literal(self.lead + '[')} {call} {more} {writer.literal(']' + self.closer)}"

    def read_calls(self, out: Transcript) -> Reading[None]:
        yield from out.reader.expect("[")
        while True:
            yield from self.read_call(out)
            out.end_call()
            if not (yield from out.reader.take(",")):
                break
            yield from out.reader.space()
        yield from out.reader.expect("]")
        out.settle()
        yield from out.reader.expect(self.closer)
        out.settle()


def as_object(arguments: Any) -> Mapping[str, Any]:
    """Arguments that are not an object, such as those of a call that was cut short, become the one value of one."""
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
