"""What release 0.1 made public. Anything may be added; nothing here may be removed or changed."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
import typer.main

import drafttree
from drafttree import bench, cli
from drafttree.formats import calibration, chat, drafter, journal, results, run
from drafttree.server import app
from drafttree.server.settings import Settings

LIBRARY = {
    "LLM": """
        model draft='auto' *weights='auto' *backend='auto' *device='auto' *threads=None *revision=None
        *max_context=None *cache_bytes=None *calibration=None *corpus=() *prefix_cache=True
    """,
    "LLM.encode": "self prompt *chat_template_kwargs=None *tools=None",
    "LLM.generate": "self prompt params=None speculation=None *chat_template_kwargs=None *trace=None",
    "LLM.generate_batch": "self prompts params=None speculation=None *chat_template_kwargs=None *on_result=None",
    "LLM.has_chat_template": "",
    "LLM.max_context": "",
    "LLM.reset": "self",
    "LLM.stream": "self prompt params=None speculation=None *chat_template_kwargs=None *trace=None",
    "Chunk": "*text *token_ids=<factory> *reasoning='' *content='' *logprobs=None *top_logprobs=None *result=None",
    "DrafttreeError": "",
    "Result": """
        *text *token_ids *finish_reason *seed *logprobs *top_logprobs *stats *reasoning='' *content=''
        *tool_calls=<factory> *prompt_logprobs=None *prompt_top_logprobs=None *relaxed=False
    """,
    "Result.message": "",
    "SamplingParams": """
        *temperature=None *top_k=None *top_p=None *min_p=None *seed=None *max_tokens=None *stop=None
        *repetition_penalty=None *presence_penalty=0.0 *frequency_penalty=0.0 *logit_bias=None *min_tokens=0
        *ignore_eos=False *logprobs=None *prompt_logprobs=None *response_format=None *tools=None *tool_choice=None
        *parallel_tool_calls=None
    """,
    "Speculation": """
        method='auto' budget=None depth=None *width=None *branching=None *threshold=None *verifier=None
        *draft_temperature=None *min_match=None *prune=None *retrieved=None *trim=None *draft_model=None *share=None
        *beta=None *tau=None
    """,
    "Stats": """
        *prompt_tokens=0 *cached_tokens=0 *decode_tokens=0 *decode_passes=0 *draft_passes=0 *drafted_tokens=0
        *accepted_tokens=0 *prefill_seconds=0.0 *decode_seconds=0.0 *draft_seconds=0.0 *verify_seconds=0.0
    """,
    "Stats.tokens_per_pass": "",
    "Stats.tokens_per_second": "",
    "ToolCall": "*id *name *arguments",
}
# bench's --output has no default here: it means the folder `study` only with --study.
FLAGS = {
    "generate": """
        prompt --input --output --trace --raw=False --json=False --model=HuggingFaceTB/SmolLM2-1.7B-Instruct
        --draft=auto --weights=auto --backend=auto --device=auto --threads --revision --max-context --cache-bytes
        --calibration --corpus --prefix-cache=True --no-prefix-cache=True --temperature --top-k --top-p --min-p
        --seed --max-tokens --stop --repetition-penalty --presence-penalty=0.0 --frequency-penalty=0.0 --logit-bias
        --min-tokens=0 --ignore-eos=False --logprobs --prompt-logprobs --method=auto --budget --depth --width
        --branching --threshold --verifier --draft-temperature --min-match --prune --retrieved --trim --draft-model
        --no-draft-model --share --no-share --beta --tau --chat-template-kwargs --response-format --tools
        --tool-choice --parallel-tool-calls --no-parallel-tool-calls --replicas --ray-address
    """,
    "chat": """
        --system --model=HuggingFaceTB/SmolLM2-1.7B-Instruct --draft=auto --weights=auto --backend=auto
        --device=auto --threads --revision --max-context --cache-bytes --calibration --corpus --prefix-cache=True
        --no-prefix-cache=True --temperature --top-k --top-p --min-p --seed --max-tokens --stop --repetition-penalty
        --presence-penalty=0.0 --frequency-penalty=0.0 --logit-bias --min-tokens=0 --ignore-eos=False --logprobs
        --prompt-logprobs --method=auto --budget --depth --width --branching --threshold --verifier
        --draft-temperature --min-match --prune --retrieved --trim --draft-model --no-draft-model --share --no-share
        --beta --tau --chat-template-kwargs --response-format --tools --tool-choice --parallel-tool-calls
        --no-parallel-tool-calls
    """,
    "serve": """
        --host=127.0.0.1 --port=8000 --api-key --model-name --max-queue=128 --max-body-bytes=2097152
        --stall-seconds=30.0 --drain-seconds=60.0 --model=HuggingFaceTB/SmolLM2-1.7B-Instruct --draft=auto
        --weights=auto --backend=auto --device=auto --threads --revision --max-context --cache-bytes --calibration
        --corpus --prefix-cache=True --no-prefix-cache=True --temperature --top-k --top-p --min-p --seed
        --max-tokens --stop --repetition-penalty --presence-penalty=0.0 --frequency-penalty=0.0 --logit-bias
        --min-tokens=0 --ignore-eos=False --logprobs --prompt-logprobs --method=auto --budget --depth --width
        --branching --threshold --verifier --draft-temperature --min-match --prune --retrieved --trim --draft-model
        --no-draft-model --share --no-share --beta --tau --chat-template-kwargs --replicas --ray-address
    """,
    "bench": """
        --input --methods --every=1 --max-chars=1200 --against --against-fields --against-key --quality
        --profile=False --plot --kernels=False --load=False --rates --clients --requests=16 --study --output
        --json=False --model=HuggingFaceTB/SmolLM2-1.7B-Instruct --draft=auto --weights=auto --backend=auto
        --device=auto --threads --revision --max-context --cache-bytes --calibration --corpus --prefix-cache=True
        --no-prefix-cache=True --temperature --top-k --top-p --min-p --seed --max-tokens --stop --repetition-penalty
        --presence-penalty=0.0 --frequency-penalty=0.0 --logit-bias --min-tokens=0 --ignore-eos=False --logprobs
        --prompt-logprobs --method=auto --budget --depth --width --branching --threshold --verifier
        --draft-temperature --min-match --prune --retrieved --trim --draft-model --no-draft-model --share --no-share
        --beta --tau --chat-template-kwargs
    """,
    "calibrate": """
        --output=calibration.safetensors --input --tokens=30000 --vocabulary --json=False
        --model=HuggingFaceTB/SmolLM2-1.7B-Instruct --draft=auto --weights=auto --backend=auto --device=auto
        --threads --revision --max-context --cache-bytes --calibration --corpus --prefix-cache=True
        --no-prefix-cache=True --temperature --top-k --top-p --min-p --seed --max-tokens --stop --repetition-penalty
        --presence-penalty=0.0 --frequency-penalty=0.0 --logit-bias --min-tokens=0 --ignore-eos=False --logprobs
        --prompt-logprobs --chat-template-kwargs
    """,
    "train": """
        --output --kind=redrafter --data --minutes=30.0 --disk-bytes=8000000000 --depth --seed=0 --json=False
        --model=HuggingFaceTB/SmolLM2-1.7B-Instruct --draft=auto --weights=auto --backend=auto --device=auto
        --threads --revision --max-context --cache-bytes --calibration --corpus --prefix-cache=True
        --no-prefix-cache=True --chat-template-kwargs
    """,
}
ROUTES = {
    ("POST", "/v1/completions"),
    ("GET", "/metrics"),
    ("POST", "/v1/chat/completions"),
    ("GET", "/health"),
    ("GET", "/v1/models/{name:path}"),
    ("GET", "/v1/models"),
}
# The module of each stored format, and the release's version of it.
FORMATS = {
    "calibration": (calibration, 1),
    "chat": (chat, 1),
    "drafter": (drafter, 1),
    "results": (results, 1),
    "run": (run, 1),
    "study": (journal, 1),
}


def parameters(function):
    """Each parameter as it is spelled in a signature, without its type. A keyword-only one starts with `*`."""
    spelled = []
    for parameter in inspect.signature(function).parameters.values():
        star = "*" if parameter.kind is parameter.KEYWORD_ONLY else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        spelled.append(star + parameter.name + default)
    return spelled


def library():
    """The parameters of each public class and method. A dataclass's are its fields; a property has none."""
    found = {}
    for name in drafttree.__all__:
        cls = getattr(drafttree, name)
        found[name] = [] if issubclass(cls, Exception) else parameters(cls)
        for attribute, member in inspect.getmembers(cls):
            if isinstance(member, property):
                found[f"{name}.{attribute}"] = []
            elif inspect.isfunction(member) and not attribute.startswith("_"):
                found[f"{name}.{attribute}"] = parameters(member)
    return found


def flags():
    """Each command's flags, with their defaults."""
    return {
        name: [
            flag if option.default is None else f"{flag}={option.default}"
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        ]
        for name, command in typer.main.get_command(cli.app).commands.items()
    }


@pytest.mark.parametrize("name", LIBRARY)
def test_names_keep_their_parameters(name):
    released, present = LIBRARY[name].split(), library()[name]
    positional = [parameter for parameter in released if not parameter.startswith("*")]
    assert present[: len(positional)] == positional
    assert set(released) <= set(present)
    assert all("=" in added for added in set(present) - set(released))


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    assert set(FLAGS[command].split()) <= set(flags()[command])


def test_the_server_keeps_its_routes():
    with mock.patch.object(app, "with_origins", lambda inner, settings: inner):
        routes = app.create_app(mock.Mock(settings=Settings(names=["model"]))).routes
    assert {(method, route.path) for route in routes for method in route.methods} >= ROUTES


@pytest.mark.parametrize("name", FORMATS)
def test_every_version_of_a_format_has_a_sample(name):
    """The format's own tests open the samples."""
    module, released = FORMATS[name]
    assert released <= module.VERSION
    for version in range(released, module.VERSION + 1):
        assert list(Path(__file__).parent.glob(f"samples/*{name}-v{version}*"))


def test_reports_keep_their_version():
    assert bench.FORMAT_VERSION == 1
