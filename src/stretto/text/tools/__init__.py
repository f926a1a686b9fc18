"""Tool calls: the forms that models write them in, as parsers and as grammars."""
