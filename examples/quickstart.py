"""A running sum of the values whose score is high. The comparison and the mask fuse into the scan's one kernel.

stepwell run examples/quickstart.py:program --verify
"""

import torch


def masked_running_sum(values, scores):
    return torch.where(scores > 0.5, values, 0).cumsum(0)


def program():
    length = 2**22
    return masked_running_sum, (torch.randn(length), torch.rand(length))
