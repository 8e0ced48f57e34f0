"""The fixture `soft0`, which pytest finds once anyverbs is installed.

def test_pingpong(soft0):
    subprocess.run(["ibv_devinfo", "-d", "soft0"], check=True)

@pytest.mark.soft0(fault="loss=1%", seed=7)
def test_pingpong_under_loss(): ...
"""

import os
import subprocess
import sys
from collections.abc import Iterator

import pytest

__all__ = ["Soft0", "pytest_configure", "soft0"]


class Soft0:
    """Puts the processes that a test starts on soft0, and hides any cards from them.

    It sets variables in `os.environ`, so a process that is given its own `env` needs them passed.
    """

    def __init__(self) -> None:
        self._patch = pytest.MonkeyPatch()

    def configure(self, **options: object) -> None:
        """Replaces the options, for the processes that start from now on.

        They are the flags of `anyverbs run`, as in `fault=["loss=1%", "delay=5ms"]`, `seed=7`,
        `devices=2`, `udp_port=14791` or `strict=True`.
        """
        flags = []
        for name, value in {"hide_cards": True, **options}.items():
            flag = "--" + name.replace("_", "-")
            for one in value if isinstance(value, list | tuple) else [value]:
                if one is not None and one is not False:
                    flags.append(flag if one is True else f"{flag}={one}")
        self._patch.undo()
        command = [sys.executable, "-m", "anyverbs", "env", "--plain", *flags]
        result = subprocess.run(command, capture_output=True, check=False)
        if result.returncode:
            pytest.fail(f"cannot set soft0 up: {os.fsdecode(result.stderr)}", pytrace=False)
        for line in result.stdout.splitlines():
            name, _, value = os.fsdecode(line).partition("=")
            self._patch.setenv(name, value)


@pytest.fixture
def soft0(request: pytest.FixtureRequest) -> Iterator[Soft0]:
    """Puts the test's subprocesses on the software RDMA device, with its `soft0` marks' options."""
    options: dict[str, object] = {}
    for mark in request.node.iter_markers("soft0"):
        if mark.args:
            pytest.fail(f"the mark soft0 takes only keywords, not {mark.args}", pytrace=False)
        options = {**mark.kwargs, **options}
    device = Soft0()
    device.configure(**options)
    yield device
    device._patch.undo()


@pytest.fixture(autouse=True)
def _soft0_if_marked(request: pytest.FixtureRequest) -> None:
    if request.node.get_closest_marker("soft0"):
        request.getfixturevalue("soft0")


def pytest_configure(config: pytest.Config) -> None:
    """Declares the mark."""
    line = "soft0(**options): run subprocesses on soft0, with the flags of `anyverbs run`"
    config.addinivalue_line("markers", line)
