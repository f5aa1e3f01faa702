"""The discounted return of each step of a rollout that holds many episodes: one scan, from the last step back.

python examples/discounted_returns.py
stepwell run examples/discounted_returns.py:program --verify
"""

import stepwell
import torch

DISCOUNT = 0.99


def prepend(future, now):
    """Joins two stretches of steps. Each has a return, and a weight for whatever follows it."""
    (future_weight, future_return), (weight, own_return) = future, now
    return weight * future_weight, own_return + weight * future_return


def discounted_returns(rewards, ends_episode):
    """G[t] = rewards[t] + DISCOUNT * G[t + 1], or just rewards[t] at an episode's end, over [environment, time]."""
    weights = torch.where(ends_episode, 0.0, DISCOUNT)
    return stepwell.associative_scan(prepend, (weights, rewards), dim=1, reverse=True)[1]


def program():
    device, steps = ("cuda", 2**20) if torch.cuda.is_available() else ("cpu", 2000)
    return discounted_returns, (torch.rand(8, steps, device=device), torch.rand(8, steps, device=device) < 0.005)


if __name__ == "__main__":
    function, inputs = program()
    compiled = stepwell.compile(function, inputs)
    torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=1e-5, atol=1e-5)
    print("matches eager; kernels:", *(f"{kernel.name} ({kernel.strategy})" for kernel in compiled.report.kernels))
