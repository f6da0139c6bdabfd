"""What only a real GPU can show: waits, threads, missing packages and NCCL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from cases import LOOPBACK, Case

from drcme_torch import DRCMELayer, _search
from drcme_torch._bank import processes
from drcme_torch._runtime import cuda as runtime

KINDS = ["scalar", "classes"]


def usual(name, device, **options):
    case = Case(name, 3000, 16, 70, torch.float32)
    return case.layer(**options).to(device), case.queries.to(device).requires_grad_()


def with_gradient(head, queries):
    output = head(queries)
    return output, *torch.autograd.grad(output.square().sum(), queries)


@pytest.mark.parametrize("name", KINDS)
def test_the_usual_call_and_its_backward_pass_wait_once(cuda, name, monkeypatch):
    head, queries = usual(name, cuda)
    waits, wait_for = [], runtime.wait_for
    monkeypatch.setattr(runtime, "wait_for", lambda index: waits.append(wait_for(index)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with_gradient(head, queries)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@pytest.mark.parametrize("name", KINDS)
def test_threads_with_streams_of_their_own(cuda, name):
    head, queries = usual(name, cuda)
    batches = [(queries.detach() + shift / 50).requires_grad_() for shift in range(60)]
    expected = [with_gradient(head, batch) for batch in batches]
    torch.cuda.synchronize()

    def on_a_stream(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            return [t.cpu() for t in with_gradient(head, batches[number])]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(on_a_stream, range(60)))
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_device=False)


@pytest.mark.parametrize("has_triton", [True, False])
def test_classes_need_only_torch(cuda, has_triton, monkeypatch):
    head, queries = usual("classes", cuda)
    expected = with_gradient(head, queries)
    monkeypatch.setattr(runtime, "can_launch", lambda device: False)
    monkeypatch.setattr(runtime, "_prepared", None)
    monkeypatch.setattr(_search.gpu, "runs_triton", lambda device: has_triton)
    torch.testing.assert_close(with_gradient(head, queries), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("mode", ["replicated", "sharded"])
def test_the_exchanges_of_one_rank_over_nccl(cuda, name, mode, monkeypatch, tmp_path):
    case = Case(name, 300, dtype=torch.float32)
    queries, keys, targets = (tensor.to(cuda) for tensor in case.data)

    def results(head):
        head.to(cuda).bank.add(keys, targets)
        found = *with_gradient(head, queries.requires_grad_()), head.train().loss(keys, targets)
        return *found, DRCMELayer.from_state_dict(head.state_dict(), distributed="local").bank.keys

    expected = results(case.layer(False))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setattr(processes, "active", lambda mode: mode != "local")
    store = (tmp_path / "store").as_uri()
    dist.init_process_group("nccl", store, world_size=1, rank=0, device_id=cuda)
    try:
        found = results(case.layer(False, distributed=mode))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
