"""The same program as `tern train`."""

from tern.cli.app import run_script

if __name__ == "__main__":
    run_script("train")
