"""`python -m tern`, which is also how torchrun starts it."""

from tern.cli.app import main

if __name__ == "__main__":
    main()
