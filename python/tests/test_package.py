"""The wheel as a whole: what it imports, its command, its fixture and its manual."""

import doctest
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anyverbs
import anyverbs.mooncake

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("anyverbs")


def output(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=120, **options
    ).stdout


def test_import_loads_no_verbs_gpu_or_tensor_library(run):
    script = """
        import re, sys, anyverbs, anyverbs.mooncake
        print(re.findall("libibverbs|libcuda|libamdhip|double", open("/proc/self/maps").read()))
        print({"numpy", "torch", "asyncio"} & set(sys.modules))
    """
    assert run(script) == "[]\nset()\n"


def test_all_that_is_public_has_a_docstring():
    public = [getattr(anyverbs, name) for name in anyverbs.__all__ if name != "__version__"]
    for item in [*public, anyverbs.mooncake.TransferEngine]:
        members = vars(item) if inspect.isclass(item) else {}
        own = [it for name, it in members.items() if not name.startswith("_")]
        assert all(it.__doc__ for it in [item, *own]), item


def test_command_runs_a_c_program_with_nothing_on_the_path(tmp_path):
    if not (program := shutil.which("ibv_devices")):
        pytest.skip("ibverbs-utils is not installed")
    bare = {"PATH": "", "HOME": str(tmp_path)}
    assert "soft0" in output(COMMAND, "run", "--", program, env=bare)


def test_command_leaves_the_programs_variables_signals_and_status_alone(tmp_path):
    bare, show = {"HOME": str(tmp_path)}, "grep SigIgn /proc/self/status; echo $LC_CTYPE"
    command = [COMMAND, "run", "--", "/bin/sh", "-c"]
    assert output(*command, show, env=bare) == output("/bin/sh", "-c", show, env=bare)
    assert subprocess.run([*command, "exit 7"], check=False).returncode == 7
    assert subprocess.run([COMMAND, "run", "--", "absent"], check=False).returncode == 127


@pytest.mark.parametrize("command", [[COMMAND], [sys.executable, "-I", "-m", "anyverbs"]])
def test_command_starts_its_second_process(command):
    rows = json.loads(output(*command, "bench", "--op", "pages", "--millis", "10", "--json"))
    assert rows[0]["value"] > 0


def test_fixture_puts_subprocesses_on_soft0_with_faults(pytester):
    if not shutil.which("ibv_devinfo"):
        pytest.skip("ibverbs-utils is not installed")
    pytester.makepyfile("""
        import os, subprocess, pytest

        def devinfo():
            return subprocess.run(["ibv_devinfo"], capture_output=True, text=True).stdout

        def test_plain(soft0):
            assert "soft0" in devinfo() and "soft1" not in devinfo()
            soft0.configure(devices=2)
            assert "soft1" in devinfo()
            soft0.configure(strict=False)
            assert "soft1" not in devinfo()

        @pytest.mark.soft0(devices=2, fault=["soft1:port-down=0s", "loss=1%"])
        def test_marked():
            assert devinfo().count("PORT_DOWN") == 1 and "PORT_ACTIVE" in devinfo()

        def test_without():
            assert "soft0" not in devinfo() and "ANYVERBS_FAULT" not in os.environ

        @pytest.mark.soft0(fault="loss=200%")
        def test_bad_fault():
            pass
    """)
    result = pytester.runpytest_subprocess("--strict-markers")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["cannot set soft0 up*200%*"])


@pytest.mark.soft0(served=True)
@pytest.mark.parametrize("location", ["host", *anyverbs.locations()[-1:]])
def test_example_runs_also_under_the_fixture(location):
    printed = output(sys.executable, ROOT / "examples/kv_cache.py", "--memory", location)
    assert printed.count("each is right") == 3 and "has been revoked" in printed


def test_docstrings_example_works():
    assert doctest.testmod(anyverbs)[:2] == (0, 4)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_in_the_manual_runs(run, page):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    assert blocks
    for block in blocks:
        run(block)
