"""Answer a question from documents: embed, rerank and chat against one server.

stretto serve sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2 \
    HuggingFaceTB/SmolLM2-360M-Instruct
python examples/rag.py [URL [EMBEDDER RERANKER CHAT_MODEL]]
"""

import json
import sys
from urllib.request import Request, urlopen

import numpy as np

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
EMBEDDER, RERANKER, CHAT_MODEL = sys.argv[2:] or (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)
DOCUMENTS = [
    "The library opens at nine on weekdays, and at eleven on Saturdays.",
    "Members may borrow up to twelve books for three weeks.",
    "The swimming pool is closed on Saturdays in winter.",
    "Late books cost twenty cents a day.",
    "The cafe on the ground floor serves lunch from noon.",
]
QUESTION = "When does the library open on Saturdays?"


def post(route, **body):
    headers = {"Content-Type": "application/json"}
    with urlopen(Request(URL + route, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


def embed(texts):
    entries = post("/v1/embeddings", model=EMBEDDER, input=texts)["data"]
    return np.array([entry["embedding"] for entry in entries])


# Embeddings have length 1, so their dot product is their cosine. It finds candidates cheaply.
similarities = embed(DOCUMENTS) @ embed([QUESTION])[0]
candidates = [DOCUMENTS[index] for index in np.argsort(-similarities)[:3]]

# The reranker reads the question together with each candidate, which is slower and more exact.
ranked = post("/v1/rerank", model=RERANKER, query=QUESTION, documents=candidates, top_n=1)
source = candidates[ranked["results"][0]["index"]]
print("Source:", source)

messages = [{"role": "user", "content": f"Answer from this text: {source}\n\n{QUESTION}"}]
reply = post("/v1/chat/completions", model=CHAT_MODEL, messages=messages, max_tokens=60)
print("Answer:", reply["choices"][0]["message"]["content"])
