"""Varied prompts, for a user who has none."""

import random
from collections.abc import Iterator

SUBJECTS = """
    tides, compound interest, vaccines, the printing press, black holes, sourdough, chess openings, inflation,
    photosynthesis, volcanoes, jazz, the Roman Empire, sleep, recycling, electric cars, bird migration, encryption,
    elections, coffee, marathon training, databases, climate change, the immune system, bridges, poetry, job
    interviews, neural networks, gardening, taxes, the Moon, friendship, supply chains, earthquakes, photography,
    learning a language, football, contracts, coral reefs, public transport, moving house, ancient Egypt, probability,
    a family dinner, the news
"""
PROGRAMS = """
    counts the words in a file, finds prime numbers, removes duplicates from a list, parses a date, walks a binary
    tree, retries a failed request, validates an email address, multiplies two matrices, groups records by a key,
    caches results
"""
ON_SUBJECTS = (
    "Explain {subject} to a beginner.",
    "What are three common misconceptions about {subject}?",
    "Write a short story that involves {subject} and {other}.",
    "Write an email to a colleague about {subject}.",
    "Compare {subject} with {other}.",
    "Write a short news report about {subject}, then summarize it.",
    "Give me practical, step-by-step advice on {subject}.",
    "Make up an arithmetic word problem about {subject} with the numbers {a} and {b}, and solve it.",
    "Write a dialogue between two people who disagree about {subject}.",
    "Who were the important people in the history of {subject}, and when did they live?",
    "Describe {subject} as a JSON object.",
    "Write two sentences about {subject} in {language}, and translate them into English.",
    "Write a function in {code} that {program}, and explain it.",
)
OPENINGS = """
    | Who | What | When did | Where | Why | How | Which | Can you | I | My | Write a | Write a story about | Explain |
    Describe | Imagine you are | Give me | Compare | Tell me about | What is the history of | Write a program that |
    Write an email | Write a news article about | Write about {subject} and | A question about {subject}: |
    Summarize this news report: | Summarize this text about {subject}: | Read the passage and answer the question. In |
    Translate this: | A shop sells {a} | There are {a} | If {a} | Solve this problem: | Who was | What happened |
    Rewrite this:
"""


def own_prompts(seed: int) -> Iterator[str]:
    rng = random.Random(seed)
    subjects, programs = _items(SUBJECTS), _items(PROGRAMS)
    while True:
        for form in ON_SUBJECTS:
            subject, other = rng.sample(subjects, 2)
            yield form.format(
                subject=subject,
                other=other,
                a=rng.randrange(2, 30),
                b=rng.randrange(30, 500),
                language=rng.choice(["French", "German", "Spanish"]),
                code=rng.choice(["Python", "Python", "JavaScript", "C++"]),
                program=rng.choice(programs),
            )


def own_openings(seed: int) -> Iterator[str]:
    """The first words of a user's turn. Left to itself, a model asks much the same thing each time."""
    rng, subjects, openings = random.Random(seed), _items(SUBJECTS), OPENINGS.strip().split("|")
    while True:
        for opening in rng.sample(openings, len(openings)):
            yield opening.strip().format(subject=rng.choice(subjects), a=rng.randrange(2, 90))


def _items(text: str) -> list[str]:
    return [" ".join(item.split()) for item in text.split(",")]
