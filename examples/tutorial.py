"""The program that docs/tutorial.md follows: each row's running share of its total."""

import torch


def running_share(x):
    weights = x.exp()
    total = weights.sum(1, keepdim=True)
    return weights.cumsum(1) / total


def program():
    return running_share, (torch.randn(512, 1000),)
