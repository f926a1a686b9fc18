"""The tiny encoders, and the texts whose embeddings and scores their folders hold."""

import shutil

import numpy as np

from tests.support.tiny import FIXTURES

ENCODERS = FIXTURES / "encoders"
QUERY = "Where is the cafe?"
TEXTS = [
    "Hello there.",
    "Café in 東京, naïve ﬁsh 🍕!",
    "",
    "  two  spaces\nand a line",
    "the quick brown fox jumps over the lazy dog, and then runs on into the hills. " * 2,
]


def expected(name):
    return np.load(ENCODERS / name / "expected.npy")


def qwen3_rerank_prompt(query, document):
    """The prompt of Qwen3-Reranker's model card, with its default instruction."""
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n"
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        f"<Query>: {query}\n<Document>: {document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def rag_models(folder, chat_path):
    """The files of the models `embedder`, `reranker` and `chat`, in a folder."""
    shutil.copy(ENCODERS / "bert/peer.gguf", folder / "embedder.gguf")
    shutil.copy(ENCODERS / "xlm-roberta-reranker/peer.gguf", folder / "reranker.gguf")
    shutil.copy(chat_path, folder / "chat.gguf")
    return sorted(folder.glob("*.gguf"))
