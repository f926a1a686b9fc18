"""How far a vision model's answers lie from those of transformers in float32.

    python benchmarks/picture_agreement.py CHECKPOINT MODEL.gguf PICTURE...

For each picture, transformers describes it greedily. Stretto then reads the same file and question,
and scores that answer. Needs torch and transformers beside Stretto.
"""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from stretto.chat.conversation import Conversation
from stretto.loading import load_chat_model

QUESTION = "Describe this picture in detail."


def messages(picture):
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def reference(processor, model, path, tokens):
    """The prompt's ids, the answer's ids, and the logits before each of the latter."""
    text = processor.apply_chat_template(messages(None), add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(path).convert("RGB")], return_tensors="pt")
    done = model.generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    return prompt, done.sequences[0, len(prompt) :].tolist(), torch.cat(done.logits)


def own_logits(chat, path, answer):
    """Stretto's prompt, and its logits before each token of the answer."""
    request = chat.prepare(Conversation(messages(path), {"max_tokens": 0})).request
    rows = {}

    def keep(position, outputs):
        if position >= len(request.prompt) - 1:
            rows[position] = outputs["logits"].copy()

    prompt = [*request.prompt, *answer[:-1]]
    chat.model.engine.complete(replace(request, prompt=prompt, on_row=keep))
    return list(request.prompt), torch.from_numpy(np.array(list(rows.values())))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("model")
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()

    processor = transformers.AutoProcessor.from_pretrained(arguments.checkpoint)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        arguments.checkpoint, dtype=torch.float32
    )
    chat = load_chat_model(arguments.model, {})
    with closing(chat.model):
        for path in arguments.pictures:
            prompt, answer, expected = reference(processor, model, path, arguments.tokens)
            own_prompt, actual = own_logits(chat, path, answer)
            p, q = (logits.double().log_softmax(1) for logits in (expected, actual))
            divergences = (p.exp() * (p - q)).sum(1)
            same = int((p.argmax(1) == q.argmax(1)).sum())
            print(
                f"{path.name}: {'the same' if prompt == own_prompt else 'ANOTHER'} prompt of "
                f"{len(own_prompt)} tokens; KL {divergences.mean():.2g} on average and "
                f"{divergences.max():.2g} at most; {same} of {len(answer)} top tokens agree"
            )
            print(f"  {processor.decode(answer)!r}", flush=True)


if __name__ == "__main__":
    main()
