"""A model edits a file through a tool: decode tokens a second of `auto` and of `plain`, in turns.

python benchmarks/edit.py SmolLM3-3B-Q4_K_M.gguf
"""

import json
import statistics
import sys
from typing import Any

from drafttree import LLM, Result, SamplingParams, Speculation

ROUNDS = 2
MAX_TOKENS = {"auto": 400, "plain": 32}  # Plain decoding's rate is flat, so a few tokens give it.

# Tools return a file in either way. Given the Python file as plain text, SmolLM3-3B fails to escape it.
READ_AS_JSON = {"stock.py"}

# For each file, the change to make and its text.
FILES = {
    "stock.py": (
        "rename the function `low_items` to `scarce_items`",
        '''import csv
from collections import defaultdict


def read_stock(path):
    """Returns the count of each item in the warehouse."""
    counts = defaultdict(int)
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            counts[row["item"]] += int(row["count"])
    return counts


def low_items(counts, threshold=5):
    return sorted(item for item, count in counts.items() if count < threshold)


def report(path):
    counts = read_stock(path)
    for item in low_items(counts):
        print(f"{item}: only {counts[item]} left")
    print("Total:", sum(counts.values()))


if __name__ == "__main__":
    report("stock.csv")
''',
    ),
    "retry.js": (
        "rename the function `pause` to `sleep`",
        """const DEFAULTS = { attempts: 3, delay: 200, factor: 2 };

function pause(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

export async function fetchJson(url, options = {}) {
  const { attempts, delay, factor } = { ...DEFAULTS, ...options };
  let lastError;
  for (let i = 0; i < attempts; i++) {
    try {
      const response = await fetch(url, { headers: { Accept: "application/json" } });
      if (!response.ok) {
        throw new Error("Request failed with status " + response.status);
      }
      return await response.json();
    } catch (error) {
      lastError = error;
      await pause(delay * factor ** i);
    }
  }
  throw lastError;
}
""",
    ),
}


def tool(name: str, description: str, *keys: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in keys}, "required": list(keys)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool("read_file", "Reads a file.", "path"), tool("write_file", "Writes a whole file.", "path", "content")]
OPTIONS = {"enable_thinking": False}


def chat(name: str) -> list[dict[str, Any]]:
    change, text = FILES[name]
    result = json.dumps({"path": name, "content": text}) if name in READ_AS_JSON else text
    call = {
        "id": "call1",
        "type": "function",
        "function": {"name": "read_file", "arguments": json.dumps({"path": name})},
    }
    return [
        {"role": "user", "content": f"Read {name}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call1", "content": result},
        {"role": "user", "content": f"Now {change}, and save the whole file with write_file."},
    ]


def edit(llm: LLM, name: str, method: str) -> Result:
    params = SamplingParams(temperature=0, tools=TOOLS, max_tokens=MAX_TOKENS[method])
    return llm.generate(chat(name), params, Speculation(method), chat_template_kwargs=OPTIONS)


def main() -> None:
    llm = LLM(sys.argv[1])
    print(llm)
    for name in FILES:
        rounds = [{method: edit(llm, name, method) for method in MAX_TOKENS} for _ in range(ROUNDS)]
        answer = rounds[0]["auto"]
        if "write_file" not in [call.name for call in answer.tool_calls]:
            sys.exit(f"The model did not write {name}. It said: {answer.text}")
        auto, plain = (statistics.mean(run[method].stats.tokens_per_second for run in rounds) for method in MAX_TOKENS)
        per_pass = statistics.mean(run["auto"].stats.tokens_per_pass for run in rounds)
        print(f"{name}: auto {auto:.1f} tokens/s at {per_pass:.1f} a pass, plain {plain:.1f}: {auto / plain:.2f}x")


if __name__ == "__main__":
    main()
