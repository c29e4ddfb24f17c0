"""gpt-oss's Harmony, in which an answer is a row of messages, each with a header that names its channel.

`analysis` is reasoning. `final` is content, and so is `commentary`, unless the header has a recipient such as
`to=functions.f`: then the message is a call. The prompt ends inside the first header, after `<|start|>assistant`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from drafttree.events import Reasoning, Text
from drafttree.text.forms.base import AnswerForm, Call, CallForm
from drafttree.text.forms.grammar_writer import GrammarWriter
from drafttree.text.forms.reader import Reading
from drafttree.text.forms.reasoning import ReasoningForm
from drafttree.text.forms.transcript import Prose, Transcript
from drafttree.text.forms.values import as_json, copy_json
from drafttree.text.schema.lark import either

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
NEXT = f"{START}assistant"
ANALYSIS_HEADER = f"{CHANNEL}analysis{MESSAGE}"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
RECIPIENT = " to=functions."

ANALYSIS = ReasoningForm(ANALYSIS_HEADER, END, markers=(), joint=NEXT + FINAL_HEADER)

_TOOL = re.compile(rf"{re.escape(RECIPIENT)}([\w.-]+)")


@dataclass(frozen=True)
class Harmony(CallForm):
    inner_markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    is_parallel = False
    has_preface = False  # The template refuses it beside reasoning.

    @property
    def message_markers(self) -> tuple[str, ...]:
        return ()  # They could forge another's turn.

    def shown_markers(self, has_tools: bool) -> tuple[str, ...]:
        return self.markers

    def after_prompt(self, reasoning: ReasoningForm | None, ending: str) -> AnswerForm:
        header = next((header for header in (ANALYSIS_HEADER, FINAL_HEADER) if ending.endswith(header)), "")
        return AnswerForm(self, written=header)

    def after_prefill(self, reasoning: ReasoningForm | None, text: str, in_reasoning: bool) -> AnswerForm:
        return AnswerForm(self, written=(ANALYSIS_HEADER if in_reasoning else FINAL_HEADER) + text)

    def write(self, calls: Sequence[Call]) -> str:
        header = f"{CHANNEL}commentary{RECIPIENT}{{}} {CONSTRAIN}json{MESSAGE}"
        return (END + NEXT).join(header.format(name) + as_json(arguments) for name, arguments in calls)

    def answer_rule(self, writer: GrammarWriter, form: AnswerForm) -> str:
        structure, literal, rule = writer.structure, writer.literal, writer.lark.rule
        channel, message = literal(CHANNEL), literal(MESSAGE)
        json_message = rule(f'(" "? {literal(CONSTRAIN)} "json" | " json")? {message}')
        call_channel = rule(f'{channel} ("commentary" | "analysis")')
        last = []
        for name in structure.callable:
            recipient = literal(RECIPIENT + name)
            header = f"({recipient} {call_channel} | {call_channel} {recipient})"
            last.append(f"{header} {json_message} {writer.arguments(name)}")
        earlier = f'{channel} "analysis" {message}'
        body = writer.until("body", END)
        if structure.schema is None:  # Commentary is content, and would spoil a document.
            earlier = f"{call_channel} {message}"
        if not structure.must_call:
            final = f"{message} BODY?" if structure.schema is None else f"{json_message} {writer.document()}"
            last.append(f'{channel} "final" {final}')
        return f"({earlier} {body} {literal(NEXT)})* {either(last)}"

    def read_answer(self, out: Transcript, form: AnswerForm) -> Reading[None]:
        reader = out.reader
        said: set[Prose] = set()
        while (yield from reader.peek()):
            out.settle()
            out.is_undecided = True
            yield from reader.take(NEXT)
            if not (yield from reader.sees(CHANNEL, " to=")) and not (said or out.calls):
                reader.rewind(0)
                yield from out.prose(Text)
                return
            pieces: list[str] = []
            yield from reader.copy_until(MESSAGE, pieces.append)
            if not (yield from reader.take(MESSAGE)):
                return  # A header that is cut short says nothing.
            header = "".join(pieces)
            if (tool := _TOOL.search(header)) and tool[1] in out.tools:
                out.start_call(tool[1])
                yield from copy_json(reader, out.write)
                out.end_call()
            else:
                kind: Prose = Reasoning if f"{CHANNEL}analysis" in header else Text
                if kind in said:
                    out.say(kind, "\n\n", reader.position)
                said.add(kind)
                yield from out.prose(kind, END)
            yield from reader.take(END)


HARMONY = Harmony("")
