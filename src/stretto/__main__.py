"""`python -m stretto` runs the command line."""

from stretto.cli import main

main()
