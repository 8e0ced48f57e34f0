"""Engines, a peer that never answers, and scripts in a fresh interpreter."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

import anyverbs

pytest_plugins = ["pytester"]


@pytest.fixture
def engine():
    # So long that a loaded machine does not look like a stopped holder.
    with anyverbs.Engine("127.0.0.1:0", revoke_timeout=20) as engine:
        yield engine


@pytest.fixture
def silent_ticket():
    """For 8 bytes, at an address that accepts connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with anyverbs.Engine("127.0.0.1:0", advertise=address) as owner:
            yield owner.register(bytearray(8)).lease("rw").ticket


@pytest.fixture
def run(tmp_path):
    """Runs a script that must exit with 0 and print no error, and returns what it prints."""

    def run(source, *arguments, **variables):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [sys.executable, "-X", "faulthandler", "-Wignore::DeprecationWarning", script]
            + list(arguments),
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr
        return result.stdout

    return run
