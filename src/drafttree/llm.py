"""The public `LLM`."""

import gc
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from drafttree.engine.loop import CLOSED, EngineLoop
from drafttree.engine.request import Request
from drafttree.errors import DrafttreeError
from drafttree.params import Chunk, Prompt, Result, SamplingParams, Speculation
from drafttree.runtime import Location, Runtime, as_path, load_runtime, run_requests
from drafttree.text.loading import read_template
from drafttree.trace import write_trace


class LLM:
    """A target model with its drafter. It may be used from several threads, whose requests then share passes.

    Args:
        model: A folder, a GGUF file, a hub name or URL, "owner/repo:Q4_K_M", "owner/repo:file.gguf", "ollama:NAME",
            or the short name of a model on this machine.
        draft: The same for a draft model, or for a head, published or from `drafttree train`; "mtp" for a built-in
            layer; "auto" for the best that it finds; "module:Class" for a `Drafter` of your own; None for none.
        weights: "auto" keeps the checkpoint's values exactly; "int8" and "int4" quantize the target.
        kv_cache: "auto" holds keys and values in 16 bits, or in 32 for a model in fp32; "int8" halves the target's.
        backend: "native" for CPUs, "triton" for NVIDIA GPUs, "torch", or "auto": torch if the model needs
            transformers; a CUDA GPU if the model is neither GGUF nor quantized; else native.
        device: "auto", "cpu", or a torch device such as "cuda" or "mps".
        threads: None uses the physical cores that the process may use.
        revision: A branch, tag or commit of a hub model.
        max_context: Tokens per request, prompt included. None is the model's own limit.
        cache_bytes: The limit of the KV caches, which grow with use. None is up to half of the free memory.
        calibration: A file from `drafttree calibrate`.
        corpus: Text or JSONL files that retrieval may draft from, for every request.
        prefix_cache: Whether a prompt may start from what earlier requests have read.
        parse_special: Whether a control token that a message spells, such as `<|im_end|>`, becomes that token.
        chat_template: A Jinja template to use in place of the model's own: a file, or the text.
    """

    def __init__(
        self,
        model: Location,
        draft: Location | None = "auto",
        *,
        weights: str = "auto",
        kv_cache: str = "auto",
        backend: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        revision: str | None = None,
        max_context: int | None = None,
        cache_bytes: int | None = None,
        calibration: Location | None = None,
        corpus: Location | Sequence[Location] = (),
        prefix_cache: bool = True,
        parse_special: bool = False,
        chat_template: Location | None = None,
    ) -> None:
        runtime = load_runtime(
            model,
            draft,
            weights=weights,
            kv_cache=kv_cache,
            backend=backend,
            device=device,
            threads=threads,
            revision=revision,
            max_context=max_context,
            cache_bytes=cache_bytes,
            calibration=calibration,
            corpus=corpus,
            prefix_cache=prefix_cache,
            parse_special=parse_special,
            chat_template=read_template(chat_template),
        )
        self._open_runtime: Runtime | None = runtime
        self._description = f"{runtime.name}, drafted by {runtime.draft_name or 'no model'}, on {runtime.ops.name}"

    @property
    def _runtime(self) -> Runtime:
        if (runtime := self._open_runtime) is None:
            raise DrafttreeError(CLOSED)
        return runtime

    def close(self) -> None:
        """Frees the weights, the caches and the threads. Requests under way get an error, and so does any later use."""
        runtime, self._open_runtime = self._open_runtime, None
        if runtime:
            runtime.loop.close()
            del runtime
            gc.collect()  # For the reference cycles of a model that transformers runs. Ours have none.

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self}>"

    def __str__(self) -> str:
        return self._description

    @property
    def max_context(self) -> int:
        """The most tokens that a request can hold, prompt included."""
        return self._runtime.intake.max_context

    @property
    def has_chat_template(self) -> bool:
        return self._runtime.tokenizer.template is not None

    def encode(
        self,
        prompt: Prompt,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """The token ids of a prompt. Refuses any prompt that `generate` would."""
        return self._runtime.intake.encode(prompt, chat_template_kwargs, SamplingParams(tools=tools)._structure().tools)

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        speculation: Speculation | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        trace: Location | None = None,
    ) -> Result:
        """Continues a prompt: chat messages, raw text (no template is applied), or token ids.

        `trace` names an HTML file to write, which shows each step's tree.
        """
        *_, last = self.stream(prompt, params, speculation, chat_template_kwargs=chat_template_kwargs, trace=trace)
        return cast(Result, last.result)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        speculation: Speculation | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        trace: Location | None = None,
    ) -> Iterator[Chunk]:
        """Like `generate`, one step at a time. The last chunk carries the result. Leaving early cancels."""
        request = self._runtime.intake.request(prompt, params, speculation, chat_template_kwargs, trace is not None)
        chunks = (chunk for _, chunk in _run(self._runtime.loop, [request]))
        if trace is None:
            return chunks
        path = as_path("trace", trace)
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise DrafttreeError(f"Cannot write the trace to {path}; name a file in a folder that exists.")
        return self._traced(request, chunks, path, (speculation or Speculation()).method)

    def _traced(self, request: Request, chunks: Iterator[Chunk], path: Path, method: str) -> Iterator[Chunk]:
        steps = request.drafting.steps
        assert steps is not None
        for chunk in chunks:
            if chunk.result:
                write_trace(path, f"{method}: {self}", steps, chunk.result, self._runtime.tokenizer)
            yield chunk

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        speculation: Speculation | Sequence[Speculation] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        on_result: Callable[[int, Result], object] | None = None,
    ) -> list[Result]:
        """Runs prompts together, and returns their results in the order given.

        `params` and `speculation` are one for all, or one per prompt. `on_result` gets each prompt's index and result
        as soon as it is finished.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Sequence):
            raise DrafttreeError(f"prompts is {prompts!r:.80}; give a list of prompts.")
        settings = zip(
            prompts, _each("params", params, prompts), _each("speculation", speculation, prompts), strict=True
        )
        requests = []
        for index, (prompt, its_params, its_speculation) in enumerate(settings):
            try:
                requests.append(self._runtime.intake.request(prompt, its_params, its_speculation, chat_template_kwargs))
            except DrafttreeError as error:
                raise DrafttreeError(f"Prompt {index}: {error}") from error
        results = {}
        with closing(_run(self._runtime.loop, requests)) as chunks:
            for index, chunk in chunks:
                if chunk.result:
                    results[index] = chunk.result
                    if on_result:
                        on_result(index, chunk.result)
        return [results[index] for index in range(len(requests))]

    def reset(self) -> None:
        """Forgets cached prefixes and shared text. Measured costs and acceptance rates, which hold no text, stay."""
        with self._runtime.loop.between_steps() as engine:
            engine.forget_prefixes()
            self._runtime.resources.forget_text()


def _run(loop: EngineLoop, requests: Sequence[Request]) -> Generator[tuple[int, Chunk], None, None]:
    """Raises the first error of any request."""
    with closing(run_requests(loop, requests)) as items:
        for index, item in items:
            if isinstance(item, DrafttreeError):
                raise item
            yield index, item


def runtime_of(llm: LLM) -> Runtime:
    """For drafttree's own front ends. It is not public."""
    return llm._runtime


def _each(name: str, value: Any, prompts: Sequence[Prompt]) -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise DrafttreeError(
            f"{name} has {len(value)} entries for {len(prompts)} prompts; give one, or one per prompt."
        )
    return value
