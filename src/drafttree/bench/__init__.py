"""Benchmarks. Machines are noisy, so contenders always take turns within one run."""

import resource
import sys
from typing import Any

from drafttree.backends.machine import processor_name
from drafttree.llm import LLM

FORMAT_VERSION = 1


def report_header(llm: LLM, kind: str) -> dict[str, Any]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "engine": str(llm),
        "processor": processor_name(),
        "peak_memory_bytes": peak,
    }
