"""`python -m tests.support.cuda ARGUMENTS` is the `stretto` command on an interpreted GPU."""

from stretto.backends.cuda import binding
from stretto.cli import main
from tests.support.cuda.driver import Card, FakeCuda

fake = FakeCuda([Card(memory=4 << 30)], check_races=False)
binding.load_library = lambda: fake
try:
    main()
finally:
    fake.check()
