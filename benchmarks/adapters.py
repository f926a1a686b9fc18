"""Makes a random LoRA adapter with peft, and compares Stretto's logits with peft's.

    python benchmarks/adapters.py make OWNER/REPO FOLDER     # needs torch, transformers and peft
    python benchmarks/adapters.py compare MODEL.gguf FOLDER  # needs Stretto
    python benchmarks/adapters.py time MODEL.gguf FOLDER

`make` adapts every linear layer at rank 16, and keeps peft's float32 logits for some text in the
folder. `--mixed` uses rsLoRA, and other ranks and alphas in some layers. `compare` prints the KL
divergence from those logits without the adapter, with it, and for any `--merged` file.
`time` alternates short answers of the model without and with the adapter, and prints the medians.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

TOKENS = 256


def make(options):
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    mixed = {
        "use_rslora": True,
        "lora_alpha": 8,
        "rank_pattern": {r"layers\.[0-3]\..*": 4, "v_proj": 30},
        "alpha_pattern": {"o_proj": 4},
    }
    config = {"r": 16, "lora_alpha": 32} | (mixed if options.mixed else {})
    linear = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    targets = sorted({name.rpartition(".")[2] for name in linear} - {"lm_head"})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **config)).eval()
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(topics["types"]).input_ids
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if "lora_B" in name:
                weights.normal_(std=0.02)
        logits = model(torch.tensor([ids[:TOKENS]])).logits[0]
    model.save_pretrained(options.folder)
    np.savez(options.folder / "expected.npz", ids=ids[:TOKENS], logits=logits.numpy())


def log_probabilities(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare(options):
    from stretto import LLM

    saved = np.load(options.folder / "expected.npz")
    expected = log_probabilities(saved["logits"])
    runs = {"without": (options.model, None), "with": (options.model, options.folder)}
    if options.merged:
        runs["merged"] = (options.merged, None)
    for label, (model, adapter) in runs.items():
        with LLM(model, lora=adapter, ctx_size=512, spec_type="none") as llm:
            actual = log_probabilities(llm.logits(saved["ids"].tolist()))
        print(f"{label}: KL {(np.exp(expected) * (expected - actual)).sum(axis=1).mean():.2g}")


def time(options):
    from stretto import LLM

    settings = {"ctx_size": 512, "spec_type": "none", "device": "cpu"}
    asked = {"max_tokens": 17, "ignore_eos": True, "cache_prompt": False}
    with (
        LLM(options.model, **settings) as plain,
        LLM(options.model, lora=options.folder, **settings) as adapted,
    ):
        runs = [
            [llm.generate(range(100, 164), **asked).timings for llm in (plain, adapted)]
            for _ in range(9)
        ]
    for field in ("prompt_per_second", "predicted_per_second"):
        before, after = np.median([[each[field] for each in pair] for pair in runs], axis=0)
        print(f"{field}: {before:.1f} without, {after:.1f} with, cost {1 - after / before:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["make", "compare", "time"])
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mixed", action="store_true")
    parser.add_argument("--merged")
    options = parser.parse_args()
    {"make": make, "compare": compare, "time": time}[options.command](options)
