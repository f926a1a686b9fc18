"""Text that is not quite Unicode."""


def well_formed(text: str) -> str:
    """Replace each half of a surrogate pair that stands alone with U+FFFD.

    JavaScript clients make such halves when they cut a string in the middle of an emoji.
    """
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
