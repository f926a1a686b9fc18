"""The speed-up from speculative decoding on unseen prompts, beside llama-server's.

    python speculation.py MODEL.gguf [--sibling SMALL.gguf] [--llama-server PROGRAM]

In each round, every contender starts afresh, answers twenty prompts on other topics, and then sees
each measured prompt once. The contenders take turns on each prompt. A figure is the decode speed
over that of Stretto's plain decoding, and Stretto's answers must equal the plain ones.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import httpx2
from servers import serving

from stretto.base.files import cache_folder
from stretto.bench.prompts import read_prompts
from stretto.chat.conversation import Conversation
from stretto.loading import load_chat_model
from stretto.memory.sequence import Sequence

PROMPTS = Path(__file__).with_name("prompts")
CONTEXT = 2048
WARM_UP_TOKENS = 192
SHORT_ANSWER = 24  # tokens
# llama-server's settings. Those with a draft model run only with --sibling.
PEERS = {
    "none": "",
    "ngram-simple": "--spec-type ngram-simple",
    "ngram-map-k4v": "--spec-type ngram-map-k4v",
    "ngram-mod": "--spec-type ngram-mod",
    "ngram-cache": "--spec-type ngram-cache",
    "draft-3": "--spec-type draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0",
    "draft-16": "--spec-type draft-simple --spec-draft-n-max 16 --spec-draft-p-min 0.75",
    "draft-3+mod": "--spec-type ngram-mod,draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0",
}


class Timed(NamedTuple):
    tokens: list[int] | None  # None from llama-server, whose arithmetic differs
    per_second: float
    seconds: float


class Stretto:
    """A model in this process, with no flags but those that make it plain."""

    def __init__(self, stack, path, sampling, **keywords):
        self.chat = load_chat_model(path, {"ctx_size": CONTEXT, **keywords})
        self.engine = stack.enter_context(closing(self.chat.model)).engine
        self.sampling = sampling

    def request(self, prompt, max_tokens):
        options = self.sampling | {"max_tokens": max_tokens}
        messages = [{"role": "user", "content": prompt}]
        return self.chat.prepare(Conversation(messages, options)).request

    def answer(self, prompt, max_tokens):
        done = self.engine.complete(self.request(prompt, max_tokens))
        timings = done.timings
        return Timed(done.tokens, timings.predicted_per_second, timings.predicted_ms / 1000)

    def replay(self, prompt, answer):
        """Let the drafters count an answer, as they would while it is generated."""
        sequence = Sequence([*self.request(prompt, 1).prompt, *answer], {}, shares=False)
        self.engine._runner.speculator.observe(sequence, len(answer))


class LlamaServer:
    def __init__(self, stack, command, sampling):
        self.url, _ = stack.enter_context(serving(*command, "-c", CONTEXT, "-np", 1))
        self.sampling = sampling

    def answer(self, prompt, max_tokens):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
        url = f"{self.url}/v1/chat/completions"
        response = httpx2.post(url, json=body | self.sampling, timeout=600, trust_env=False)
        timings = response.json()["timings"]
        return Timed(None, timings["predicted_per_second"], timings["predicted_ms"] / 1000)


def isolate(stack):
    """Hide every model and primed count on this machine, but keep the compiled kernels."""
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    kernels = cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (root / "kernels").symlink_to(kernels)
    for name in ("STRETTO_CACHE", "HF_HUB_CACHE", "OLLAMA_MODELS", "LLAMA_CACHE", "LMSTUDIO_HOME"):
        os.environ[name] = str(root)
    return root


def linked(root, *paths):
    """The first of these files, in a new folder that holds only them."""
    folder = Path(tempfile.mkdtemp(dir=root))
    for path in paths:
        (folder / path.name).symlink_to(path.resolve())
    return folder / paths[0].name


def start(name, stack, root, arguments, sampling):
    if name == "alone":
        return Stretto(stack, linked(root, arguments.model), sampling)
    if name == "sibling":
        contender = Stretto(stack, linked(root, arguments.model, arguments.sibling), sampling)
        if not contender.chat.model.plan.draft:
            sys.exit(f"{arguments.sibling} was not taken as a sibling")
        return contender
    command = [arguments.llama_server, "-m", arguments.model, *PEERS[name].split()]
    if name.startswith("draft"):
        command += ["-md", arguments.sibling]
    return LlamaServer(stack, command, sampling)


def record(plain, path, warm_up, measured, max_tokens):
    """The plain answers to all prompts, from the file if it has them."""
    answers = json.loads(path.read_text()) if path.exists() else {}
    lengths = {entry.prompt: WARM_UP_TOKENS for entry in warm_up}
    lengths |= {entry.prompt: max_tokens for entry in measured}
    missing = [prompt for prompt in lengths if prompt not in answers]
    with ThreadPoolExecutor(8) as batch:
        new = batch.map(lambda prompt: plain.answer(prompt, lengths[prompt]).tokens, missing)
        answers |= zip(missing, new, strict=True)
    path.write_text(json.dumps(answers))
    return answers


def one_round(arguments, root, warm_up, measured):
    """Each contender's decode speed, by the kind of prompt."""
    sampling = {"temperature": arguments.temp, "seed": 1}
    timed = defaultdict(list)
    with ExitStack() as stack:
        plain = Stretto(stack, arguments.model, sampling, spec_type="none")
        recorded = {}
        if arguments.replay:
            recorded = record(plain, arguments.replay, warm_up, measured, arguments.tokens)
        contenders = {
            name: start(name, stack, root, arguments, sampling) for name in arguments.contenders
        }
        for contender in contenders.values():
            for entry in warm_up:
                if not recorded:
                    contender.answer(entry.prompt, WARM_UP_TOKENS)
                elif entry is warm_up[-1]:  # The controller learns its costs.
                    contender.answer(entry.prompt, 2 * SHORT_ANSWER)
                elif isinstance(contender, Stretto):
                    contender.replay(entry.prompt, recorded[entry.prompt])

        for entry in measured if contenders else ():
            baseline = plain.answer(entry.prompt, SHORT_ANSWER if recorded else arguments.tokens)
            timed[entry.kind, "plain"].append(baseline)
            expected = recorded.get(entry.prompt, baseline.tokens)[: arguments.tokens]
            for name, contender in contenders.items():
                answer = contender.answer(entry.prompt, arguments.tokens)
                if answer.tokens not in (None, expected):
                    sys.exit(f"{name} changed the answer to {entry.prompt!r}")
                timed[entry.kind, name].append(answer)
    return {
        key: statistics.fmean([each.per_second for each in own], [each.seconds for each in own])
        for key, own in timed.items()
    }


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--sibling", type=Path, help="a small model with the same vocabulary")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--contenders", nargs="*", choices=["alone", "sibling", *PEERS])
    parser.add_argument("--kinds", nargs="+", default=["chat", "code", "edit", "agent"])
    parser.add_argument("--tokens", type=int, default=128, help="the most in a measured answer")
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--replay",
        type=Path,
        metavar="FILE",
        help="A short cut. Record the plain answers in this file once. Later rounds let Stretto's "
        "drafters count the twenty answers without generating them, skip those for llama-server, "
        f"and time plain decoding on {SHORT_ANSWER} tokens of each answer.",
    )
    arguments = parser.parse_args()
    if arguments.contenders is None:
        names = ["alone", "sibling", *(PEERS if arguments.llama_server else ())]
        has_sibling = arguments.sibling is not None
        arguments.contenders = [
            name for name in names if has_sibling or not name.startswith(("sibling", "draft"))
        ]
    return arguments


def main():
    arguments = parse_arguments()
    warm_up = read_prompts(PROMPTS / "warm-up.jsonl")
    measured = [*read_prompts(PROMPTS / "unseen.jsonl"), *read_prompts(PROMPTS / "agent.jsonl")]
    measured = [entry for entry in measured if entry.kind.split(",")[0] in arguments.kinds]
    with ExitStack() as stack:
        root = isolate(stack)
        rounds = [one_round(arguments, root, warm_up, measured) for _ in range(arguments.rounds)]
    for kind, name in rounds[0]:
        speed = statistics.median(each[kind, name] for each in rounds)
        ratios = [each[kind, name] / each[kind, "plain"] for each in rounds]
        label = f"llama-server {name}" if name in PEERS else name
        listed = " ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{kind:19}{label:28}{speed:6.1f} tok/s{statistics.median(ratios):6.2f}x  ({listed})")


if __name__ == "__main__":
    main()
