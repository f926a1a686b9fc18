"""Speculative decoding: propose tokens cheaply, and verify them in one pass of the target model.

A draft token is accepted only if it is the very token that the target samples at its parent, so
drafts never change an answer.

- speculator.py is the entry point, which the step loop calls.
- tree.py holds the draft of one sequence, which every drafter adds to.
- controller.py decides how many draft tokens a step verifies, using the timings in costs.py.
- lookup.py copies from the sequence's history, and networks/ drafts with a neural network.
- ngram.py drafts from the counts in counts.py, which start from the file of priming.py.
"""
