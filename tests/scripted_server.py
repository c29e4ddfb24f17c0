"""A server in this process, whose tiny model says what a test scripts. The engine and the parser are the real ones."""

import json
from contextlib import ExitStack, closing
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tiny import END, VOCABULARY

from drafttree import Speculation
from drafttree.server.listen import serving_in_thread
from drafttree.server.replica import Replica
from drafttree.server.settings import Defaults, Settings

KEY = "sesame"
TEMPLATE = (
    "{% if tools %}Answer with <tool_call> and a name and arguments: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Script:
    """A constraint that allows one text."""

    error = ""

    def __init__(self, tokens):
        self._tokens = [*tokens, END]

    def _next(self, path):
        return self._tokens[min(len(path), len(self._tokens) - 1)]

    def append(self, token):
        del self._tokens[0]

    def allows(self, path, token):
        return token == self._next(path)

    def forced(self, path):
        return []

    def mask(self, path):
        return (1 << self._next(path)).to_bytes(4 * (VOCABULARY // 32 + 1), "little")


class ScriptedServer(ExitStack):
    """Answers with the next of its `answers`. When there is none, the model is free."""

    def __init__(self, llm, **settings):
        super().__init__()
        self.llm, self.answers, self.prompts = llm, [], []
        replica = self.enter_context(closing(Replica(llm, Defaults(speculation=Speculation("lookup", 4)))))
        self.url = self.enter_context(serving_in_thread(replica, Settings(names=["tiny"], api_key=KEY, **settings)))
        self.root = self.url.removesuffix("/v1")
        intake, tokenizer = llm._runtime.intake, llm._runtime.tokenizer
        begin = intake.begin

        def scripted(prepared, *arguments, **options):
            request = self.last_request = begin(prepared, *arguments, **options)
            self.prompts.append(tokenizer.decode(prepared.tokens, skip_special_tokens=False))
            if self.answers:
                request.sampler.constraint = Script(tokenizer.encode(self.answers.pop(0), add_special_tokens=False))
            return request

        intake.begin = scripted
        self.callback(delattr, intake, "begin")

    def say(self, *answers):
        self.answers[:] = answers

    def post(self, path, body, headers=None):
        """Returns the status, and the JSON or the text of a stream."""
        headers = {"x-api-key": KEY} if headers is None else headers
        try:
            answer = urlopen(Request(self.root + path, json.dumps(body).encode(), headers), timeout=60)
        except HTTPError as error:
            answer = error
        with answer:
            text = answer.read().decode()
            return answer.status, json.loads(text) if answer.headers["Content-Type"] == "application/json" else text
