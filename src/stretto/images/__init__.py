"""Pictures: decoding the files that users send, and cutting them up as vision towers need them."""
