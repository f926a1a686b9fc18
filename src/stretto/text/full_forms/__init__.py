"""Built-in chat templates with tools and reasoning, for families whose files may have none.

Ollama writes the prompts of these families in code, so many of its files carry no template. Each
form here writes what the model's published template writes. The fixed sentences about tools are
those that the model was trained on.
"""

from stretto.text.full_forms import chatml, gemma4, harmony, keyed, mistral

FULL_FORMS = chatml.FORMS | gemma4.FORMS | harmony.FORMS | keyed.FORMS | mistral.FORMS
