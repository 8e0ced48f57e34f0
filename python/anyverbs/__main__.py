"""The `anyverbs` command."""

import os
import signal
import sys
from pathlib import Path

from ._native import run_command


def main() -> None:
    """Runs the command, and exits with its status."""
    # Undo what Python's start has changed, since `run` replaces this process with a program.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        os.environ.pop("LC_CTYPE", None)

    arguments = sys.argv[1:]
    interpreter_arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    sys.exit(run_command([sys.executable, *interpreter_arguments], arguments))


if __name__ == "__main__":
    main()
