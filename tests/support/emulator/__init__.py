"""Runs the CUDA kernels' own source on the CPU, through the C ABI.

It checks indexing, barriers and the waits of the copy pipeline. It says nothing about speed.
"""

import ctypes
import fcntl
import functools
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from twinmoe._specs import Spec

GUARD = 4096
POISON = 0xFF
ORDINALS = {}

device = None


class Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_char_p),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 4),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_char_p),
        ("names", ctypes.c_char_p),
        ("arrays", ctypes.POINTER(Array)),
        ("options", ctypes.c_char_p),
        ("device", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
        ("parsed", ctypes.c_void_p),
    )


class Member(ctypes.Structure):
    """A `TwinmoeMember`."""

    _fields_ = (("numbers", ctypes.c_int32 * 9), ("timeout", ctypes.c_double))


@functools.cache
def library(gpu):
    """Each GPU is a copy of the library, which a thread of its own may run."""
    here = Path(__file__).parent
    path = here.parents[2] / "build/emulator/libemulated.so"
    if gpu:
        library(0)
    else:
        with open(here / "Makefile") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # test processes may run side by side
            make = ["make", "-s", f"-j{os.cpu_count()}", f"PYTHON={sys.executable}", "-C", here]
            subprocess.run(make, check=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        loaded = ctypes.CDLL(shutil.copy(path, folder) if gpu else str(path))
    monitoring = "check_monitor", "clear_monitor", "take_failure"
    for name in "run", "join_buffer", "check_buffer", *monitoring:
        getattr(loaded, f"twinmoe_{name}").restype = ctypes.c_char_p
    return loaded


def check(error):
    if error:
        raise RuntimeError(error.decode())


def check_monitor(id):
    check(library(0).twinmoe_check_monitor(ctypes.c_int64(id)))


def clear_monitor(id):
    check(library(0).twinmoe_clear_monitor(ctypes.c_int64(id)))


def take_failure(gpu):
    check(library(gpu).twinmoe_take_failure(device))


def set_sm_count(count, shared_per_sm=228 << 10, hopper=False, gpu=0):
    """The library remembers each device, so every kind gets an ordinal of its own."""
    global device
    kind = count, shared_per_sm, 9 if hopper else 8
    device = ORDINALS.setdefault(kind, len(ORDINALS))
    library(gpu).emulator_configure(*kind)


def join_buffer(shape, id, rank, timeout, regions):
    """On GPU number `rank`."""
    member = Member((*shape, id, rank, device, 0), timeout)
    addresses = (ctypes.c_void_p * len(regions))(*(region.ctypes.data for region in regions))
    check(library(rank).twinmoe_join_buffer(ctypes.byref(member), addresses))


def guarded(spec):
    """A poisoned array, and the poisoned buffer around it."""
    size = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
    buffer = np.full(size + 2 * GUARD, POISON, np.uint8)
    return buffer[GUARD : GUARD + size].view(spec.dtype).reshape(spec.shape), buffer


def call(op, operands, options, gpu=0):
    specs = [None if a is None else Spec(a.shape, a.dtype.name) for a in operands]
    plan = op.plan(specs, options)
    given = [a for a in operands if a is not None]
    every_spec = [*filter(None, specs), *plan.results, plan.scratch]
    arrays, buffers = zip(*map(guarded, every_spec), strict=True)
    for array, operand in zip(arrays, given, strict=False):
        array[...] = operand

    described = [Array(a.ctypes.data, a.dtype.name.encode(), a.ndim, a.shape) for a in arrays]
    op_name, names, text = (plan.attributes[key].encode() for key in ("op", "arrays", "options"))
    native = Call(op_name, names, (Array * len(arrays))(*described), text, device, None)
    check(library(gpu).twinmoe_run(ctypes.byref(native)))

    for name, buffer in zip(names.split(), buffers, strict=True):
        assert (buffer[:GUARD] == POISON).all(), f"written before {name}"
        assert (buffer[-GUARD:] == POISON).all(), f"written past {name}"
    return arrays[len(given) : -1]
