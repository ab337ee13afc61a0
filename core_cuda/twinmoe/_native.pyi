from collections.abc import Sequence

class Call:
    def __init__(
        self, op: str, arrays: str, options: str, specs: Sequence[tuple[Sequence[int], str]]
    ) -> None: ...
    def scratch_bytes(self) -> int: ...
    def run(self, addresses: Sequence[int], device: int, stream: int) -> None:
        """`device` is a CUDA ordinal, or -1 for the CPU."""

def cuda_architectures() -> str:
    """Separated by spaces; empty in a CPU-only build."""

def xla_handler(cuda: bool) -> object: ...
def xla_api_version() -> tuple[int, int]: ...
