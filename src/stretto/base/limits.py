"""Limits on a request that are also compiled into kernels.

They are apart from the settings because this file's source is part of every kernel's cache key.
"""

MAX_LOGPROBS = 20  # alternatives for each token, as in OpenAI's API
