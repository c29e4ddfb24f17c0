"""Training runs on tiny models, which end after a number of steps so that no test depends on the clock."""

import json
import time
from functools import partial
from unittest import mock

from tiny import random_tokens

from drafttree import LLM, SamplingParams
from drafttree.backends.torch.ops import TorchOps
from drafttree.drafters.heads.base import describe
from drafttree.formats.drafter import HeadConfig
from drafttree.formats.features import FeatureStore
from drafttree.train import data, job, trainer
from drafttree.train.dataset import FeatureDataset
from drafttree.train.gather import Example, gather
from drafttree.train.students import STUDENTS


def write_data(path, count=100):
    path.write_text("".join(json.dumps({"prompt": random_tokens(12, seed)}) + "\n" for seed in range(count)))
    return path


def train(model, kind, output, say=lambda line: None, steps=120, **changes):
    defaults = {"minutes": 60, "disk_bytes": 10**9, "depth": None, "seed": 0, "template": None}
    if "data" not in changes:
        changes["data"] = write_data(output.with_name("data.jsonl"))
    settings = job.Settings(kind, output, **defaults | changes)
    with (
        mock.patch.multiple(job, MOST_GUESSES=0, LEAST_STEPS=steps, MEASURED_PROMPTS=1, MEASURED_TOKENS=12),
        mock.patch.multiple(data, ROUNDS=1, ANSWER_TOKENS=32, PROMPT_TOKENS=8),
        mock.patch.dict(trainer.BATCH, cpu=192),
    ):
        return job.TrainingJob(settings, partial(LLM, model), say, time.monotonic()).run(TorchOps("cpu"), "auto")


def load_student(model, kind, folder, prompts=None, params=None, depth=None):
    """An untrained student, with the features of the model's answers to these prompts."""
    llm, student = LLM(model, None), STUDENTS[kind]
    target = llm._runtime.target
    head_config = HeadConfig(kind, depth or student.depth, 2, describe(target, "tiny", llm._runtime.tokenizer))
    store = FeatureStore(folder, head_config.target.width, 0, 0, [])
    params = params or SamplingParams(temperature=0, max_tokens=32)
    for prompt in prompts or [random_tokens(12, seed) for seed in range(8)]:
        for _ in gather(llm, target, iter([Example(prompt, params)]), store, 10**6, False):
            pass
    features, ops = store.read(), TorchOps("cpu")
    return student(head_config, FeatureDataset(features, target, [], ops.device), ops, 0), features
