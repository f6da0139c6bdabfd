"""The layer inside a real process: threads, forks, imports, memory and read-only folders."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import Case

from drcme_torch import drcme


def run(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_and_calling_leave_the_process_as_it_was():
    run("""
        import random, sys, time, numpy, torch
        torch.set_num_threads(1)
        data = torch.randn(512, 32), torch.randn(20000, 32), torch.randn(20000)
        def states():
            return torch.get_rng_state().tolist(), random.getstate(), str(numpy.random.get_state())
        before = states()
        import drcme_torch
        head = drcme_torch.DRCMELayer(32)
        head.loss(data[0], data[2][:512])
        drcme_torch.drcme(*data)
        others = time.process_time() - time.thread_time()
        for _ in range(20):
            drcme_torch.drcme(*data)
        assert time.process_time() - time.thread_time() - others < 0.02, "another thread worked"
        assert torch.get_num_threads() == 1 and states() == before
        assert not {"cvxpy", "lightning", "matplotlib"} & set(sys.modules)
    """)


def test_calls_from_several_threads_give_the_right_answers(case):
    case = Case(case.name, rows=2000, queries=8 if "socp" in case.name else 100)
    head = case.layer()
    expected = head(case.queries)
    with ThreadPoolExecutor(3) as pool:
        for answer in pool.map(head, [case.queries] * 6):
            case.close(answer, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("name", ["scalar", "ball", "socp"])
def test_a_forked_loader_can_solve_after_its_parent_has(name):
    case = Case(name, rows=2000, queries=64)
    expected = drcme(*case.data, **case.options)
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
        collate_fn=lambda _: drcme(*case.data, **case.options),
    )
    case.close(list(loader), [expected] * 2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_collapsed_embeddings_are_answered_in_bounded_memory():
    # Held at once, the local problems of these queries would take over 3 GB.
    growth = run("""
        import re, torch, drcme_torch
        peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
        queries, keys, targets = torch.ones(1000, 8), torch.zeros(30000, 8), torch.randn(30000)
        drcme_torch.drcme(queries[:1].requires_grad_(), keys, targets).sum().backward()
        before = peak()
        estimate = drcme_torch.drcme(queries.requires_grad_(), keys, targets)
        estimate.sum().backward()
        assert (estimate - targets.mean()).abs().max() < 1e-6 and queries.grad.isfinite().all()
        print(peak() - before)
    """)
    assert int(growth) < 600_000


def test_it_works_where_no_cache_can_be_written():
    # Permissions do not stop root, so each folder fails the probe by which Numba tries it.
    output = run("""
        import tempfile, torch, numba
        def refuse(*_, **__):
            raise PermissionError
        tempfile.TemporaryFile = refuse
        import drcme_torch
        from drcme_torch._solvers.adversary import admit
        assert admit.stats.cache_path is None
        print(drcme_torch.drcme(torch.zeros(1), torch.zeros(2, 1), torch.tensor([1.0, 2.0])).item())
    """)
    assert float(output) == 1.5
