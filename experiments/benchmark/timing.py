"""Measure calls against each other, and whole processes."""

import itertools
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], object]


def side_by_side(
    *calls: Call, seconds: float = 0.15, rounds: int = 5, warm_up: int = 2
) -> list[float]:
    """The median milliseconds of each call."""
    return list(map(statistics.median, in_rounds(calls, seconds, rounds, warm_up)))


def in_rounds(
    calls: Sequence[Call], seconds: float, rounds: int, warm_up: int = 2
) -> list[list[float]]:
    """Each call's milliseconds in each round. They take turns, so that drift affects them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for call in [*calls] * warm_up:
        call()
    for _ in range(rounds):
        for call, record in zip(calls, times, strict=True):
            time.sleep(0.02)  # Lets the other library's spinning threads go to sleep.
            turn: list[float] = []
            end = time.perf_counter() + seconds
            while not turn or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                turn.append(time.perf_counter() - start)
            record.append(1e3 * statistics.median(turn))
    return times


def as_call(head: Callable[[Tensor], Tensor], queries: Tensor, backward: bool) -> Call:
    """One forward pass without gradients, or one with its backward pass to the queries."""
    if not backward:
        return torch.no_grad()(lambda: head(queries))
    queries = queries.clone().requires_grad_()
    return lambda: head(queries).square().sum().backward()


def in_turn(call: Callable[[Any], object], batches: Sequence[Any]) -> Call:
    """Each time on the next batch."""
    upcoming = itertools.cycle(batches)
    return lambda: call(next(upcoming))


def in_new_process(script: str) -> list[float]:
    """The numbers that a script prints."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return list(map(float, subprocess.check_output(command, text=True).split()))
