"""Prints prompts for `drafttree bench --input`, as JSON lines.

python benchmarks/prompts.py > prompts.jsonl             24 short ones, of varied kinds
python benchmarks/prompts.py --long 8000 > long.jsonl    one of about that many tokens
"""

import argparse
import json
from itertools import islice
from pathlib import Path

from drafttree.builtin_prompts import own_prompts

DOCS = Path(__file__).resolve().parent.parent / "docs"
CHARACTERS_PER_TOKEN = 3.3  # Of the manual, with SmolLM2's tokenizer.


def long_prompt(tokens: int) -> str:
    manual = "\n".join(page.read_text() for page in sorted(DOCS.glob("*.md")))
    return f"{manual[: int(tokens * CHARACTERS_PER_TOKEN)]}\n\nExplain to a newcomer what this manual describes."


def main() -> None:
    parser = argparse.ArgumentParser(description="Print prompts for drafttree bench.")
    parser.add_argument("--long", type=int, metavar="TOKENS", help="one prompt of about this length, from the manual")
    flags = parser.parse_args()
    for prompt in [long_prompt(flags.long)] if flags.long else islice(own_prompts(seed=1), 24):
        print(json.dumps({"prompt": prompt}))


if __name__ == "__main__":
    main()
