"""The one error that users see."""

import importlib.util
import shlex
import sys
import threading
from pathlib import Path


class DrafttreeError(Exception):
    """Something that the user can put right. The message names the value and the remedy."""


class PromptTooLong(DrafttreeError):
    """OpenAI's clients know this one by its code."""


class DamagedFile(DrafttreeError):
    """A model's file that cannot be read. One that is in the hub's cache gets downloaded again."""

    def __init__(self, path: Path, problem: str, remedy: str = "download it again") -> None:
        super().__init__(path, problem, remedy)
        self.path = path
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}."


class CutShort(DrafttreeError):
    """A request that failed through no fault of its own."""


class Cancelled(Exception):
    """Whoever asked for this work has left."""

    @classmethod
    def check(cls, cancel: threading.Event | None) -> None:
        if cancel and cancel.is_set():
            raise cls


EXTRAS = {
    "plot": ("matplotlib",),
    "ray": ("ray",),
    "score": ("sacrebleu", "rouge_score"),
    "serve": ("fastapi", "uvicorn", "prometheus_client", "markdown_it", "nh3"),
    "torch": ("torch",),
    "triton": ("torch", "triton"),
}


def install_hint(extra: str) -> str:
    """Names this very environment. There the name means the installed drafttree, which is not on PyPI."""
    python, install = shlex.quote(sys.executable), f"pip install 'drafttree[{extra}]'"
    return f"`{python} -m {install}`" if importlib.util.find_spec("pip") else f"`uv {install} --python {python}`"


def require_extra(feature: str, extra: str) -> None:
    if missing := [module for module in EXTRAS[extra] if importlib.util.find_spec(module) is None]:
        raise DrafttreeError(f"{feature} needs {', '.join(missing)}; install it with {install_hint(extra)}.")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"  # torch's is no MemoryError.


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def is_local_fault(error: BaseException) -> bool:
    """Whether only the work that raised it need fail.

    Ctrl-C and the timeout of a caller's alarm can land anywhere, and are the caller's.
    A panic in Rust is no `Exception`, and is local.
    """
    if isinstance(error, TimeoutError) or is_out_of_memory(error):
        return False
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
