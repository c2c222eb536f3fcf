"""Launch descriptors, which let the same kernel call be either run or only compiled."""

from typing import Any, NamedTuple

import triton


class Launch(NamedTuple):
    """A Triton kernel with its grid, runtime arguments and compile-time constants."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def run(self) -> None:
        """Launch the kernel on PyTorch's current stream."""
        self.kernel[self.grid](*self.arguments, **self.constants)


def get_block_size(length: int) -> int:
    """Return `length` rounded up to a power of two, and to at least 16, the minimum for `tl.dot`."""
    return max(16, int(triton.next_power_of_2(length)))
