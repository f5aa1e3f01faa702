"""A seeded share of PyTorch's OpInfo entries. `run.py` runs them all."""

import multiprocessing
import os
import random
from dataclasses import replace

import pytest
import run
import supported
import torch
from entries import Settings, all_entries, run_entry
from stepwell.lowering.decompose.registry import RULES

ON_GPU = torch.cuda.is_available()
SETTINGS = Settings("gpu" if ON_GPU else "kernel", samples=2, assemble=not ON_GPU)
# Each name draws for itself, so that the share stays the same when PyTorch adds entries.
SHARE = [name for name in sorted(all_entries()) if random.Random(name).random() < 0.15]


@pytest.mark.parametrize("name", SHARE)
def test_entry_agrees_with_eager(name):
    outcome = run_entry(name, SETTINGS)
    if outcome.verdict == "unexportable":
        pytest.skip(outcome.reason or "it has no samples on this device")
    assert outcome.verdict not in ("wrong", "crash"), outcome.reason


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("nn.functional.cross_entropy", "compiled"),
        ("empty", "compiled"),
        ("linalg.multi_dot", "library"),
        ("linalg.qr", "fallback"),
        ("multinomial", "fallback"),
    ],
)
def test_verdicts(name, verdict):
    assert run_entry(name, SETTINGS).verdict == verdict


@pytest.mark.parametrize("name", [*SHARE[::8], "linalg.inv", "nn.functional.prelu"])
def test_gradients_agree_with_eager(name):
    outcome = run_entry(name, replace(SETTINGS, samples=1, dtypes=("float32",), gradients=True))
    assert outcome.verdict not in ("wrong", "crash"), outcome.reason


@pytest.mark.parametrize("name", SHARE[1::8])
def test_entry_agrees_when_read_from_a_file(name):
    outcome = run_entry(name, replace(SETTINGS, samples=1, assemble=False, saved=True))
    assert outcome.verdict not in ("wrong", "crash"), outcome.reason


def test_a_wrong_gradient_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "cos", RULES["sin"])
    assert run_entry("sin", replace(SETTINGS, dtypes=("float32",), gradients=True)).verdict == "wrong"


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    assert run_entry("sin", SETTINGS).verdict == "wrong"


def test_a_crashing_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "sin", lambda call, x: x.shape[9])
    outcome = run_entry("sin", SETTINGS)
    assert outcome.verdict == "crash" and "IndexError" in outcome.reason


@pytest.mark.skipif(ON_GPU or "fork" not in multiprocessing.get_all_start_methods(), reason="needs forked workers")
def test_a_lost_worker_costs_one_entry(monkeypatch, capsys):
    monkeypatch.setitem(RULES, "sin", lambda call, x: os._exit(3))
    assert run.main(["sin", "tan", "--workers", "1", "--samples", "1"]) == 1
    printed = capsys.readouterr().out
    assert "sin the worker ended with status 3" in printed and "1 agree, with no fallback" in printed


def test_a_run_that_is_out_of_time_fails_and_says_what_is_left(capsys):
    assert run.main(["cos", "polygamma.polygamma_n_0", "--workers", "1", "--time-limit", "0"]) == 1
    printed = capsys.readouterr().out
    assert "0 of 2 entries ran" in printed and "unfinished: polygamma.polygamma_n_0 cos" in printed


def test_the_page_of_supported_ops_is_current():
    assert supported.PAGE.read_text() == supported.render(), "run: python tests/opinfo/supported.py"
