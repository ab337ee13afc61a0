"""Cases and settings at which the benchmarks run quickly on the CPU."""

from bench.suites.cases import (
    Case,
    LinearCase,
    Settings,
)

SMALL = Case(7, 2, 256, 128, "int4", 32)
SMALL_LINEAR = LinearCase(256, 192, "int4", 128)
ON_CPU = Settings(tokens=(1, 9), device="cpu", check=True)
