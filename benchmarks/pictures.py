"""The time to the first token about a picture, beside llama-server on the same two files.

    python benchmarks/pictures.py MODEL.gguf MMPROJ.gguf PICTURE --peer PATH/TO/llama-server

The servers take turns. Each round has a picture that neither has seen, and then a second question
about it. A server's tower is loaded before the first round.
"""

import argparse
import base64
import io
import statistics
import time
from contextlib import ExitStack

import httpx2
from PIL import Image
from servers import STRETTO, serving


def question(picture, text):
    file = io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def first_token(url, messages):
    """The seconds until the answer of one token has arrived, and the prompt's length."""
    body = {"messages": messages, "max_tokens": 1, "temperature": 0}
    started = time.perf_counter()
    response = httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=None, trust_env=False)
    seconds = time.perf_counter() - started
    return seconds, response.raise_for_status().json()["usage"]["prompt_tokens"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "mmproj", "picture"):
        parser.add_argument(name)
    parser.add_argument("--peer", required=True, help="the llama-server program")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    flags = ["-m", arguments.model, "--mmproj", arguments.mmproj, "-t", arguments.threads]
    commands = {"stretto": [*STRETTO, "serve"], "llama-server": [arguments.peer]}
    picture = Image.open(arguments.picture).convert("RGB")
    first = {name: [] for name in commands}
    second = {name: [] for name in commands}
    with ExitStack() as servers:
        urls = {
            name: servers.enter_context(serving(*command, *flags, "-c", 4096))[0]
            for name, command in commands.items()
        }
        # llama-server loads its tower when it starts. A narrow strip has the fewest tiles.
        first_token(urls["stretto"], [question(Image.new("RGB", (512, 8)), "Hi")])
        for number in range(arguments.rounds):
            picture.putpixel((0, 0), (number, 0, 0))
            asked = question(picture, "What is in this picture?")
            later = [{"role": "assistant", "content": "A newspaper."}]
            later.append({"role": "user", "content": "Which words can you read in it?"})
            for name, url in urls.items():
                seconds, tokens = first_token(url, [asked])
                first[name].append(seconds)
                second[name].append(first_token(url, [asked, *later])[0])
                print(f"{name}: {tokens} tokens, {seconds:.2f} s, then {second[name][-1]:.3f} s")

    ours, theirs = (statistics.median(first[name]) for name in commands)
    print(f"first token: {theirs / ours:.2f} times as soon as llama-server")
    print(f"second question: {statistics.median(second['stretto']) / ours:.1%} of the first")


if __name__ == "__main__":
    main()
