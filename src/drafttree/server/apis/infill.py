"""llama.cpp's /infill, which llama.vim and llama.vscode use."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from drafttree.server.bodies import AS_NAMED, Generation
from drafttree.server.encoding import encode
from drafttree.server.fields import NO_PENALTIES
from drafttree.server.gaps import Editor
from drafttree.server.service import Accepted, Delta, Spec
from drafttree.server.writer import Json, Writer, data_event
from drafttree.text.infill import Snippet

MAX_SNIPPETS, MAX_NAMES = 1024, 64
# llama.cpp's samplers in the order that we apply them, each with the fields that turn it off.
SAMPLERS: dict[str, Json] = {
    "penalties": dict(NO_PENALTIES),
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
}
IDLE_SAMPLERS = ("dry", "typ_p", "typical_p", "top_n_sigma", "xtc")  # Their settings are refused unless they are off.

Names = Annotated[list[str], Field(max_length=MAX_NAMES)]
Milliseconds = Annotated[float, Field(allow_inf_nan=False)]


class Extra(BaseModel):
    model_config = ConfigDict(strict=True)

    text: str
    filename: str | None = None


class InfillBody(Generation):
    known: ClassVar[tuple[str, ...]] = (*AS_NAMED, "n_cache_reuse")

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[Extra], Field(max_length=MAX_SNIPPETS)] | None = None
    prompt: str | None = None  # The current line, up to the cursor.
    n_indent: Annotated[int, Field(ge=0)] | None = None
    t_max_predict_ms: Milliseconds | None = None
    t_max_prompt_ms: Milliseconds | None = None
    samplers: Names | None = None
    response_fields: Names | None = None

    def _sampler_fields(self) -> Json:
        """Turns off the samplers that are not listed."""
        if self.samplers is None:
            return {}
        fields = {key: off for name in SAMPLERS if name not in self.samplers for key, off in SAMPLERS[name].items()}
        listed = [name for name in self.samplers if name in SAMPLERS]
        if listed != [name for name in SAMPLERS if name in listed]:
            self.warnings.add(f"The order of samplers is not applied; it is always {', '.join(SAMPLERS)}.")
        for name in self.samplers:
            if name == "infill" and "temperature" not in self.samplers:
                fields["temperature"] = 0
                self.warnings.add("The sampler 'infill' is not applied; the likeliest token is taken in its place.")
            elif name not in SAMPLERS and name not in IDLE_SAMPLERS:
                self.warnings.add(f"The sampler {name!r:.40} is not applied.")
        return fields

    def make_spec(self) -> Spec:
        """With n_predict of 0 the prompt is only cached, and the one token that its pass yields is left out."""
        if (self.t_max_prompt_ms or 0) > 0:
            self.warnings.add("t_max_prompt_ms is not applied; the whole prompt is read.")
        editor = Editor(
            snippets=[Snippet(extra.filename or "snippet", extra.text) for extra in self.input_extra or ()],
            least_indent=self.n_indent or 0,
            most_seconds=(self.t_max_predict_ms or 0) / 1000,
        )
        fields = self._sampler_fields() | {"max_tokens": 1 if self.token_limit == 0 else None}
        return self.spec_of([self.input_prefix + (self.prompt or "")], fields, suffix=self.input_suffix, editor=editor)

    def writer(self, model: str, accepted: Accepted) -> Writer:
        return InfillWriter(self, model, accepted)


def _selected(answer: Json, paths: list[str]) -> Json:
    """The fields at paths such as "timings/prompt_n", each under its whole path."""
    found = {}
    for path in paths:
        value: Any = answer
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            found[path] = value
    return found


class InfillWriter(Writer):
    def __init__(self, body: InfillBody, model: str, accepted: Accepted) -> None:
        super().__init__(body.spec, bool(body.stream), model, accepted)
        self._silent = body.token_limit == 0
        self._paths = body.response_fields
        self._held: list[str] = []  # For an answer that is not streamed.

    @property
    def generated_tokens(self) -> int:
        return 0 if self._silent else super().generated_tokens

    def write(self, delta: Delta) -> bytes:
        if self._silent or not delta.text:
            return b""
        if self.streams:
            return data_event(encode({"index": 0, "content": delta.text, "stop": False}))
        self._held.append(delta.text)
        return b""

    def end(self) -> bytes:
        result = self.results[0]
        is_limit = self._silent or result.finish_reason == "length"
        answer = {
            "index": 0,
            "content": "".join(self._held),
            "stop": True,
            "stop_type": "limit" if is_limit else "word" if result.stop_string else "eos",
            "stopping_word": "" if is_limit else result.stop_string or "",
            "model": self.model,
            "seed": result.seed,
            "truncated": self.accepted.is_cut,
            "tokens_predicted": self.generated_tokens,
            "tokens_evaluated": self.prompt_tokens,
            "tokens_cached": self.prompt_tokens + result.stats.decode_tokens,  # What the cache holds now.
            "timings": self.timings,
        }
        data = encode((_selected(answer, self._paths) if self._paths else answer) | self.warnings)
        return data_event(data) if self.streams else data
