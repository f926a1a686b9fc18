"""The parts of `stretto run`: a conversation, how its answers are printed, and the chat around it.

`session.py` and `printing.py` serve a single answer too. They import neither prompt_toolkit nor
rich, so that a piped answer starts sooner.
"""
