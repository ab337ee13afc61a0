"""`python -m bench.functions`, on the CPU and on a small layer."""

import inspect

import pytest

import twinmoe.torch as tm
from bench import functions
from bench.suites.cases import Case
from bench.suites.functions import ELSEWHERE

SMALL = {"layer": Case(8, 2, 128, 128, "int4", 128), "dense": (128, 128)}


def run(capsys, *argv):
    assert functions.main([*argv, "--device", "cpu"], **SMALL) == 0
    return [(line[:34].strip(), line[34:].split()) for line in capsys.readouterr().out.splitlines()]


def test_every_public_function_is_timed(capsys):
    timed = {name.split()[0] for name, _ in run(capsys, "--list")}
    public = {name: f for name in tm.__all__ if inspect.isfunction(f := getattr(tm, name))}
    # Those of a whole model only call on its modules.
    own = {name for name, f in public.items() if "model" not in inspect.signature(f).parameters}
    assert own - timed == ELSEWHERE.keys()


def test_every_row_runs(capsys):
    first = {name: sizes[0] for name, sizes in run(capsys, "--list")}
    sizes = dict.fromkeys(first.values())
    for size in sizes:
        names = [name for name in first if first[name] == size]
        _, *lines = run(capsys, *names, "--clocks", "torch", "--sizes", size)
        assert [name for name, _ in lines] == names
        assert all(float(cells[-1]) > 0 for _, cells in lines)


def test_rows_run_in_jax(capsys):
    rows = "stages", "requantize int4/32", "load_state_dict*", "load_tensor"
    _, *lines = run(capsys, *rows, "--clocks", "jax", "jit", "--sizes", "1", "2")
    assert [len(cells) for _, cells in lines] == [4, 3, 2, 2]  # only the first compiles


def test_an_unknown_row_is_refused(capsys):
    with pytest.raises(SystemExit):
        functions.main(["rout", "--device", "cpu"])
    assert "no row matches 'rout'" in capsys.readouterr().err
