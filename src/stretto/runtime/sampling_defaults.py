"""The sampling options that a model's makers recommend in its file."""

import logging
from contextlib import suppress

from stretto.base.errors import InputError
from stretto.base.options import Options
from stretto.formats.metadata import Metadata

log = logging.getLogger(__name__)

# The option that each key under `general.sampling` sets.
_OPTION_OF_KEY = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "sequence": "samplers",
}


def recommended_options(metadata: Metadata) -> Options:
    """Stretto's defaults, changed by each of the file's recommendations that is valid."""
    options = Options()
    for key, name in _OPTION_OF_KEY.items():
        with suppress(InputError):
            options = options.changed({name: metadata.get(f"general.sampling.{key}")})
    if metadata.get("general.sampling.mirostat"):
        log.warning("the model recommends Mirostat sampling, which is not supported and stays off")
    return options
