"""JSON schemas: what a grammar can enforce of one, and the check of everything else.

`document` reads a schema of any draft into one spelling. `simplify` reduces it to the `shapes`
that grammars are written from, and relaxes what they cannot express. `check` then holds the
finished value to the whole schema.
"""
