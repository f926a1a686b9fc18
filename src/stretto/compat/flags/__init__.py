"""Command lines, launch profiles and variables of other servers, translated for `stretto serve`.

table.py says what becomes of each flag and variable, and translate.py applies it.
"""
