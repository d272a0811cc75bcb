"""Putting the plugin in place, each time in a process of its own."""

import os
import subprocess
import sys

import pytest

INSTALL = "from hpu_runner.ops import install_simulator; install_simulator(); "


def start(code, **variables):
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", code],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_the_card_loads_in_silence_and_is_not_passed_on_to_children():
    code = INSTALL + (
        "import os, sys; install_simulator(); print('paddle' in sys.modules); import paddle; "
        "print(paddle.empty([1]).item(), paddle.device.get_device(), "
        "repr(os.environ['CUSTOM_DEVICE_ROOT']))"
    )
    # Fresh memory holds NaN.
    assert start(code, CUSTOM_DEVICE_ROOT="").communicate() == ("False\nnan sim_hpu:0 ''\n", "")


def test_nor_is_it_passed_on_by_the_child_of_a_process_that_never_imported_paddle():
    child = INSTALL + "import os, paddle; print('CUSTOM_DEVICE_ROOT' in os.environ)"
    code = INSTALL + f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert start(code).communicate()[0] == "False\n"


def test_the_kernels_are_registered_though_their_modules_were_imported_before_paddle():
    code = INSTALL + (
        "import hpu_runner.ops.sim.fused.mlp, paddle; from hpu_runner.ops.sim.card import Card; "
        "x = paddle.full([2], 1.0); x + x; print(dict(Card.in_use.fell_back))"
    )
    assert start(code).communicate() == ("{}\n", "")


def test_processes_that_compile_at_once_leave_one_library(tmp_path):
    for process in [start(INSTALL, XDG_CACHE_HOME=tmp_path) for _ in range(2)]:
        assert process.communicate() == ("", "")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["libsim_hpu.so"]
    assert start(INSTALL, XDG_CACHE_HOME=tmp_path, CXX="absent").communicate() == ("", "")


@pytest.mark.parametrize(
    ("before", "variables", "message"),
    [
        ("", {"CXX": "absent"}, "no C++ compiler called 'absent'"),
        ("", {"CXX": "false"}, "did not compile"),
        ("", {"XDG_CACHE_HOME": __file__}, "point XDG_CACHE_HOME at a folder"),
        (
            "import sys; sys.modules['paddle'] = sys; ",
            {},
            "call hpu_runner.ops.install_simulator() first",
        ),
    ],
)
def test_what_stands_in_the_way_is_named(tmp_path, before, variables, message):
    _, errors = start(before + INSTALL, **{"XDG_CACHE_HOME": tmp_path} | variables).communicate()
    assert "ConfigError" in errors
    assert message in errors
