"""Groups of flags that several commands share. Each group is a function from its flags to one object."""

import dataclasses
import functools
import inspect
import json
import secrets
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Context, Option

from drafttree.cli.flags import is_given, parse_size
from drafttree.cli.output import note
from drafttree.cli.waiting import loading_bar
from drafttree.errors import DrafttreeError, first_line
from drafttree.params import SamplingParams, Speculation, parse_setting

if TYPE_CHECKING:
    from drafttree.llm import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MODEL_HELP = "A name from `drafttree models`, a hub name or URL, owner/repo:Q4_K_M, a GGUF file or a folder."

LOGPROB_FLAGS = ("logprobs", "prompt_logprobs")

Command = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Load:
    """Loads the model that the flags describe."""

    flags: dict[str, Any]
    needs_template: bool = False  # The command has --chat-template-kwargs.
    is_logged: bool = False  # It says what it has loaded even if no terminal shows that.

    def with_model(self, context: Context, named: str | None) -> "Load":
        """With the model that the command has as its argument, if any."""
        if named is None:
            return self
        if is_given(context, "model") and self.flags["model"] != named:
            raise DrafttreeError(f"The model is given as {named!r}, and --model is {self.flags['model']!r}; give one.")
        return dataclasses.replace(self, flags={**self.flags, "model": named})

    def __call__(self, **overrides: Any) -> "LLM":
        from drafttree.llm import LLM, runtime_of

        if sys.stderr.isatty():
            note(f"Loading {self.flags['model']}...")
        with loading_bar():
            llm = LLM(**{**self.flags, **overrides})
        runtime = runtime_of(llm)
        has_chosen = self.flags.get("draft") == "auto" and runtime.draft_name
        if sys.stderr.isatty() or has_chosen or self.is_logged:
            note(
                f"{runtime.name}, drafted by {runtime.draft_name or 'no model'}",
                f"Kernels: {runtime.ops.name}. Context: {llm.max_context:,} tokens.",
            )
        if self.needs_template and not llm.has_chat_template:
            warnings.warn("--chat-template-kwargs has no effect, as this model has no chat template.", stacklevel=1)
        return llm


class Replicas(NamedTuple):
    number: int
    address: str | None


def with_groups(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Replaces each named parameter of a command with the flags of its group."""

    def decorate(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def run(**values: Any) -> None:
            built = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
            if built.get("template"):
                built["load"] = dataclasses.replace(built["load"], needs_template=True)
            command(**values, **built)

        direct = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        parameters = [*direct, *(parameter for group in flags.values() for parameter in group.values())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def with_defaults(params: SamplingParams, max_tokens: int, **defaults: Any) -> SamplingParams:
    """A command's own choices, for the flags that the user left out."""
    if params.seed == -1:  # These commands count up from the seed, and give every contender the same one.
        params = dataclasses.replace(params, seed=secrets.randbits(31))
    defaults["max_tokens"] = max(max_tokens, params.min_tokens)
    return dataclasses.replace(params, **{k: v for k, v in defaults.items() if getattr(params, k) is None})


def parse_object(flag: str, text: str | None, example: str) -> dict[str, Any] | None:
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise DrafttreeError(f"{flag} is {text!r}; give a JSON object such as '{example}'.")
    return value or None


_model = functools.partial(Option, rich_help_panel="Model")
_sampling = functools.partial(Option, rich_help_panel="Sampling (unset flags follow the model's generation config)")
_speculation = functools.partial(Option, rich_help_panel="Speculation")
_structure = functools.partial(Option, rich_help_panel="Structured output")
_ray = functools.partial(Option, rich_help_panel="Ray")


NamedModel = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")]
Draft = Annotated[
    str, _model(metavar="NAME", help="A draft model or head; 'auto' for the best that it finds; 'none' for none.")
]
Weights = Annotated[
    str, _model(metavar="TYPE", help="'auto' keeps the model's values; 'int8' and 'int4' quantize them.")
]
KvCache = Annotated[str, _model(metavar="TYPE", help="'auto' for 16 bits; or 'int8', for long contexts.")]
Revision = Annotated[str | None, _model(metavar="NAME", help="A branch, tag or commit of the model.")]
System = Annotated[str | None, Option(metavar="TEXT", help="The system message.")]


def draft_or_none(draft: str) -> str | None:
    return None if draft.lower() == "none" else draft


def model_flags(
    model: Annotated[str, _model("--model", "-m", metavar="NAME", help=MODEL_HELP)] = DEFAULT_MODEL,
    draft: Draft = "auto",
    weights: Weights = "auto",
    kv_cache: KvCache = "auto",
    backend: Annotated[
        str,
        _model(
            metavar="NAME",
            help="'native' (our kernels for CPUs), 'triton' (our kernels for NVIDIA GPUs), 'torch' or 'auto'.",
        ),
    ] = "auto",
    device: Annotated[str, _model(metavar="NAME", help="'cpu', 'cuda', 'mps' or 'auto'.")] = "auto",
    threads: Annotated[
        int | None, _model("--threads", "-t", metavar="N", help="By default, the usable physical cores.")
    ] = None,
    revision: Revision = None,
    max_context: Annotated[
        int | None,
        _model(
            "--max-context",
            "-c",
            parser=parse_size,
            metavar="N",
            help="Tokens per request, prompt included, such as 8K. By default, the model's limit.",
        ),
    ] = None,
    cache_bytes: Annotated[
        int | None,
        _model(
            parser=parse_size,
            metavar="SIZE",
            help="The KV caches' limit, such as 2G. By default, up to half of free memory.",
        ),
    ] = None,
    calibration: Annotated[str | None, _model(metavar="FILE", help="A file from `drafttree calibrate`.")] = None,
    corpus: Annotated[
        list[str] | None, _model(metavar="FILE", help="A text or JSONL file to draft from. May be repeated.")
    ] = None,
    prefix_cache: Annotated[bool, _model(help="Start prompts from what earlier ones have read.")] = True,
    parse_special: Annotated[
        bool, _model("--parse-special", help="Let messages spell control tokens, such as <|im_end|>.")
    ] = False,
    chat_template: Annotated[
        str | None,
        _model(metavar="FILE", help="A Jinja template to use in place of the model's own: a file, or the text."),
    ] = None,
) -> Load:
    return Load({**locals(), "draft": draft_or_none(draft)})


def sampling_flags(
    temperature: Annotated[float | None, _sampling(metavar="X", help="0 is greedy.")] = None,
    top_k: Annotated[int | None, _sampling(metavar="N", help="Keep this many tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling(metavar="X", help="Keep the likeliest tokens up to this mass.")] = None,
    min_p: Annotated[
        float | None, _sampling(metavar="X", help="Drop tokens under this share of the top probability.")
    ] = None,
    seed: Annotated[int | None, _sampling(metavar="N", help="The same seed gives the same text.")] = None,
    max_tokens: Annotated[
        int | None, _sampling("--max-tokens", "-n", metavar="N", help="The most tokens to generate.")
    ] = None,
    stop: Annotated[list[str] | None, _sampling(metavar="TEXT", help="Stop before this text. May be repeated.")] = None,
    stop_token_ids: Annotated[
        list[int] | None, _sampling(metavar="N", help="Stop at this token. May be repeated.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, _sampling(metavar="X", help="Above 1 discourages tokens already seen.")
    ] = None,
    presence_penalty: Annotated[float, _sampling(metavar="X", help="Subtracted once from generated tokens.")] = 0.0,
    frequency_penalty: Annotated[
        float, _sampling(metavar="X", help="Subtracted for each time a token was generated.")
    ] = 0.0,
    logit_bias: Annotated[str | None, _sampling(metavar="JSON", help="JSON, from token id to bias.")] = None,
    min_tokens: Annotated[int, _sampling(metavar="N", help="Do not stop before this many tokens.")] = 0,
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", help="Go on past end tokens.")] = False,
    skip_special_tokens: Annotated[bool, _sampling(help="Leave special tokens out of the text.")] = True,
    logprobs: Annotated[
        int | None, _sampling(metavar="N", help="Report logprobs, with this many alternatives.")
    ] = None,
    prompt_logprobs: Annotated[int | None, _sampling(metavar="N", help="The same for the prompt's tokens.")] = None,
) -> SamplingParams:
    flags = dict(locals())
    if biases := parse_object("--logit-bias", flags.pop("logit_bias"), '{"42": -5}'):
        flags["logit_bias"] = {int(token) if token.isdecimal() else token: bias for token, bias in biases.items()}
    return SamplingParams(**flags)


def speculation_flags(
    method: Annotated[
        str,
        _speculation(
            metavar="NAME",
            help="auto, plain, chain, tree, staged, lookup, rasd, redrafter, specdec, "
            "sd, spectr, rsd-c, rsd-s, dyspec, or module:Class for a drafter of your own.",
        ),
    ] = "auto",
    budget: Annotated[int | None, _speculation(metavar="N", help="Draft nodes per pass.")] = None,
    depth: Annotated[int | None, _speculation(metavar="N", help="The longest guess.")] = None,
    width: Annotated[
        int | None, _speculation(metavar="N", help="The beam, the chains, or the nodes scored per pass.")
    ] = None,
    branching: Annotated[
        str | None, _speculation(metavar="LIST", help="rsd-c: children per node at each depth, as 3x2x1.")
    ] = None,
    threshold: Annotated[
        float | None, _speculation(metavar="X", help="dyspec: draw all slots worth this, by layers.")
    ] = None,
    verifier: Annotated[
        str | None,
        _speculation(metavar="NAME", help="match; rrs, traversal or kseq for sampled trees; relaxed (lossy)."),
    ] = None,
    draft_temperature: Annotated[
        float | None, _speculation(metavar="X", help="Sampled trees: the drafter's own.")
    ] = None,
    min_match: Annotated[
        int | None, _speculation(metavar="N", help="Retrieval: the fewest tokens that must match.")
    ] = None,
    prune: Annotated[
        int | None, _speculation(metavar="N", help="rasd: the drafter's top tokens that may start a guess.")
    ] = None,
    retrieved: Annotated[int | None, _speculation(metavar="N", help="rasd: the nodes set aside for retrieval.")] = None,
    trim: Annotated[
        str | None, _speculation(metavar="SIZE", help="The drafter's vocabulary: a size, true or false.")
    ] = None,
    draft_model: Annotated[bool | None, _speculation(help="auto: whether to use the draft model.")] = None,
    share: Annotated[bool | None, _speculation(help="Draft from the text of earlier requests too.")] = None,
    beta: Annotated[
        int | None, _speculation(metavar="N", help="relaxed: keep guesses among this many top tokens.")
    ] = None,
    tau: Annotated[
        float | None, _speculation(metavar="X", help="relaxed: keep guesses within this of the best logit.")
    ] = None,
) -> Speculation:
    flags = dict(locals())
    return Speculation(**{name: parse_setting(name, v) if isinstance(v, str) else v for name, v in flags.items()})


def _json_or_file(flag: str, text: str | None) -> Any:
    try:
        return text and json.loads(text if text.lstrip()[:1] in "{[" else Path(text).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DrafttreeError(f"{flag} is {text!r:.80} ({first_line(error)}); give JSON, or a file of it.") from error


def structure_flags(
    response_format: Annotated[
        str | None, _structure(metavar="JSON", help="A JSON schema for the answer, or a file with one.")
    ] = None,
    tools: Annotated[
        str | None, _structure(metavar="JSON", help="A JSON list of tools in OpenAI's form, or a file with one.")
    ] = None,
    tool_choice: Annotated[
        str | None, _structure(metavar="NAME", help="auto, none, required, or a tool's name.")
    ] = None,
    parallel_tool_calls: Annotated[bool | None, _structure(help="Whether one answer may make several calls.")] = None,
) -> dict[str, Any]:
    """Fields of SamplingParams."""
    flags = dict(locals())
    return flags | {
        name: _json_or_file(f"--{name.replace('_', '-')}", flags[name]) for name in ("response_format", "tools")
    }


def replica_flags(
    replicas: Annotated[int | None, _ray(min=1, metavar="N", help="Run this many copies of the model, on Ray.")] = None,
    ray_address: Annotated[
        str | None, _ray(metavar="ADDRESS", help="A cluster to join. By default, one on this machine.")
    ] = None,
) -> Replicas | None:
    return Replicas(replicas or 1, ray_address) if replicas or ray_address else None


def template_flags(
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="JSON, passed to the chat template.")
    ] = None,
) -> dict[str, Any] | None:
    return parse_object("--chat-template-kwargs", chat_template_kwargs, '{"enable_thinking": false}')
