"""The facts against which tests evaluate execution rules."""

from stretto.compat.rules import FACTS

NOW = {name: kind() for name, kind in FACTS.items()} | {"modelId": "tiny-q4", "numLayers": 1}
