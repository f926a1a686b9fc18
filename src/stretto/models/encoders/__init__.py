"""Encoders: models that turn a whole text into an embedding, or a pair of texts into a score."""

from stretto.models.encoders.bert import BERT
from stretto.models.encoders.embedding_gemma import EMBEDDING_GEMMA
from stretto.models.encoders.modern_bert import MODERN_BERT
from stretto.models.encoders.nomic_bert import NOMIC_BERT

ENCODERS = {
    family.architecture: family for family in (BERT, EMBEDDING_GEMMA, MODERN_BERT, NOMIC_BERT)
}
