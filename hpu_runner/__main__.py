import sys
from contextlib import suppress
from pathlib import Path

if __name__ == "__main__":
    # `python -m` searches the current folder first, where a secrets.py would hide Python's own.
    with suppress(FileNotFoundError):  # the folder may be gone
        if Path(sys.path[0]) == Path.cwd():
            del sys.path[0]

    from hpu_runner.cli.main import main

    main(prog_name="hpu-runner")
