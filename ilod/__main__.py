"""`python -m ilod` is the `ilod` command."""

from .cli.main import main

main()
