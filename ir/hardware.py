"""What GPUs of each compute capability have."""

WARP = 32
FIRST_WITH_CLUSTERS = 90  # and with atomics on vectors
LARGEST_CLUSTER = 8  # that every such GPU runs
WITH_TENSOR_MEMORY, TENSOR_MEMORY_COLUMNS = range(100, 120), 512

_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


def shared_bytes_of(capability: int) -> int:
    """The most that one block can ask for."""
    return 1024 * _SHARED_KIB.get(capability, 99)
