"""The layer inside a real process: threads, forks, imports, memory and read-only folders."""

import os
import shutil
import subprocess
import sys
import textwrap
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest
import torch
from cases import Case
from numba.core.codegen import get_host_cpu_features
from packaging.requirements import Requirement

from drcme_torch import drcme
from drcme_torch._runtime import kernels

PACKAGE = Path(kernels.__file__).parents[1]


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
        from drcme_torch._solvers.adversary import _admit_each
        assert _admit_each.stats.cache_path is None
        print(drcme_torch.drcme(torch.zeros(1), torch.zeros(2, 1), torch.tensor([1.0, 2.0])).item())
    """)
    assert float(output) == 1.5


def test_a_changed_kernel_or_vector_width_changes_every_cache_key(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from drcme_torch._search.cpu import scan, simd
        print(scan._scan._cache._impl.filename_base, simd.VECTORS)
    """
    narrow, wide = (run(script, NUMBA_CPU_FEATURES=f"{sign}avx512bw").split() for sign in "-+")
    with (tmp_path / PACKAGE.name / "_search/cpu/heap.py").open("a") as file:
        file.write("SHORT_LIST = 256\n")
    edited = run(script, NUMBA_CPU_FEATURES="+avx512bw").split()
    assert (narrow[1], wide[1]) == ("1", "4") and len({narrow[0], wide[0], edited[0]}) == 3


@pytest.mark.parametrize("features", ["", "avx2", "avx2 avxvnni", "avx2 avx512bw"])
def test_a_build_for_any_processor_finds_the_right_neighbours(features):
    flags = [f"+{name}" for name in features.split()]
    if not set(flags) <= set(get_host_cpu_features().split(",")):
        pytest.skip("this processor cannot run that build")
    script = """
        import torch, drcme_torch
        from drcme_torch._search.cpu import bank_codes
        queries, keys = torch.randn(70, 21), torch.randn(3000, 21)
        sifted, sift = [], bank_codes.sift
        bank_codes.sift = lambda points, *rest: sifted.append(len(points)) or sift(points, *rest)
        # These have the largest codes, whose products must not overflow.
        queries[:9], keys[:500] = (rows.sign() + rows / 999 for rows in (queries[:9], keys[:500]))
        head = drcme_torch.DRCMELayer(21, k=5, rho=0).eval()
        head.bank.add(keys, keys[:, 0], range(3000))
        for write in (
            lambda: None,
            lambda: head.bank.add(queries + 0.1, queries[:, 1], range(3000, 3070)),
            lambda: head.bank.update(range(30), queries[:30] - 0.2),
            lambda: head.bank.remove(range(3000, 3020)),
            lambda: head.load_state_dict(head.state_dict()),
        ):
            write()
            found = [head.solve(some) for some in (queries, queries[:50])]
            rows = torch.cdist(queries.double(), head.bank.keys.double()).topk(5, largest=False)[1]
            for each in found:
                assert torch.equal(each.indices, rows[: len(each.indices)])
                torch.testing.assert_close(each.estimate, head.bank.targets[each.indices].mean(1))
        from drcme_torch._search.cpu import codes, exclusions
        frame = codes.frame_of(keys, 0)._replace(axes=torch.eye(20, 21).numpy())
        short = codes.Codes(keys, 0, 0, frame)
        short.cover(keys, 3000)
        found = sift(queries.double().numpy(), keys.numpy(), 0, 5, exclusions.NO_EXCLUSIONS, short)
        answered = found[2][:, 0] < torch.inf
        rows = torch.cdist(queries.double(), keys.double()).topk(5, largest=False)[1]
        assert answered.mean() > 0.9 and (found[1] == rows.numpy())[answered].all()
        print(50 in sifted, 70 in sifted)
    """
    used_codes = run(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=",".join(flags))
    assert used_codes.split() == ["True", str(bool(flags))]


def test_it_works_on_one_thread_where_torchs_library_is_elsewhere(monkeypatch, tmp_path):
    case = Case("scalar", rows=5000, queries=300)
    expected = drcme(*case.data)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(kernels, "pool", kernels.pool.__wrapped__)
    assert torch.equal(drcme(*case.data), expected)


def test_a_workers_failure_is_the_error_that_is_raised(monkeypatch):
    @numba.njit(nogil=True)
    def kernel(start, stop, array):
        if stop == 2:
            raise MemoryError("in a worker")

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(MemoryError, match="in a worker"):
        kernels.launch(kernel, 2, torch.zeros(1), work=10**9)


def test_windows_needs_no_cone_solver_and_says_so_when_asked_for_it(monkeypatch):
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    needed = [Requirement(line) for line in project["dependencies"]]
    names = {r.name for r in needed if not r.marker or r.marker.evaluate({"sys_platform": "win32"})}
    assert names == {"torch", "numba", "numpy", "tqdm"}
    for extra in ("cuda12", "cuda13"):
        assert "numpy<2.5" in project["optional-dependencies"][extra]
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ValueError, match="no Windows build"):
        drcme(*Case("scalar").data, backend="socp")


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_any_number_of_threads_gives_the_same_answers(case, threads):
    case = Case(
        case.name,
        rows=3000,
        width=16,
        queries=4 if "socp" in case.name else 90,
        dtype=torch.float32,
    )
    head, usual, results = case.layer(), torch.get_num_threads(), []
    try:
        for count in (1, threads):
            torch.set_num_threads(count)
            queries = case.queries.clone().requires_grad_()
            outputs = torch.cat(
                [head(queries), head(queries[:2]), drcme(queries, *case.data[1:], **case.options)]
            )
            results.append((outputs, *torch.autograd.grad(outputs.exp().sum(), queries)))
    finally:
        torch.set_num_threads(usual)
    case.close(*results, 1e-5)
