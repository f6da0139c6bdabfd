"""Run the kernels on the CPU as a GPU does, with a team of threads for each query.

Between meetings the members run one after another, in an order that changes. So one who reads
what another has yet to write, or writes what another has yet to read, gets a wrong result.
The kernels are compiled for this alone, so it needs a process and a cache of its own.
"""

import ctypes
import random
import sys
import threading
from functools import partial

import numpy as np
import torch
from llvmlite import ir

from drcme_torch import DRCMELayer, drcme, solve
from drcme_torch._engine.fused import answer
from drcme_torch._runtime import lanes, teams
from drcme_torch._solvers import adversary

SIZE = 4
LOCAL, ORDER = threading.local(), random.Random(0)
ALONE, MEMBER, MEET, WORD_OF = range(4)


class Team:
    def __init__(self):
        self.turns = [threading.Semaphore(0) for _ in range(SIZE)]
        self.waiting, self.words = [], [0] * SIZE

    def pass_turn(self):
        self.waiting = self.waiting or ORDER.sample(range(SIZE), SIZE)
        self.turns[self.waiting.pop()].release()

    def meet(self):
        self.pass_turn()
        assert self.turns[LOCAL.member].acquire(timeout=120), "the members have parted"

    def run(self, work):
        def as_member(member):
            LOCAL.team, LOCAL.member = self, member
            self.turns[member].acquire()
            work()
            self.pass_turn()

        threads = [threading.Thread(target=as_member, args=[member]) for member in range(SIZE)]
        for thread in threads:
            thread.start()
        self.pass_turn()
        for thread in threads:
            thread.join()


@ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
def instruction(name, word, member):
    team = getattr(LOCAL, "team", None)
    if name == ALONE:
        return SIZE if team else 1
    if name == MEMBER:
        return LOCAL.member if team else 0
    team.words[LOCAL.member] = word
    team.meet()
    if name == WORD_OF:
        word = team.words[member]
        team.meet()
    return word


def called(name, builder, *words):
    kind = ir.FunctionType(teams.WORD, [teams.WORD] * 3).as_pointer()
    address = builder.inttoptr(teams.WORD(ctypes.cast(instruction, ctypes.c_void_p).value), kind)
    return builder.call(address, [teams.WORD(name), *(words or [teams.WORD(0)] * 2)])


class Threads:
    SIZE = SIZE
    size, member, meet, word_of = (staticmethod(partial(called, name)) for name in range(4))

    def serves(self, builder):
        return True


def launch(kernel, count, *arguments, work, scratch=None, in_teams=True):
    arrays = [a.numpy(force=True) if torch.is_tensor(a) else a for a in arguments]
    if scratch is not None:  # A team has one query, and may find anything in its scratch.
        count, arrays = len(arrays[0]), [*arrays, np.random.rand(*scratch().shape[:2])]
    kernel(0, 0, *arrays)
    for item in range(count):
        one = partial(kernel, item, item + 1, *arrays)
        Team().run(one) if in_teams else one()


def answers():
    torch.manual_seed(0)
    queries, keys = torch.randn(4, 3).requires_grad_(), torch.randn(200, 3)
    keys[100:110], numbers, labels = keys[:10], torch.randn(200), torch.randint(30, (200,))
    queries.data[0] = keys[0]  # Two classes lie alike there.
    weights, rho, results = torch.rand(200) + 0.1, torch.tensor(0.1, requires_grad=True), []
    for call in (
        partial(drcme, targets=numbers),
        partial(drcme, targets=numbers.round(), quantile=0.3, weights=weights),
        partial(drcme, targets=numbers, k=9, rho_ratio=0.1),
        partial(drcme, targets=numbers.clamp(0, 1), k=9, bounds=(0, 1), quantile=[0.2, 0.6]),
        partial(drcme, targets=numbers, decay=2, rho_spacing=rho, theta=0.5),
        partial(drcme, targets=labels, num_classes=30, k=5),
        partial(drcme, targets=labels, num_classes=30, decay=2, rho_spacing=rho),
        partial(drcme, targets=labels % 3, num_classes=3, weights=weights),
        partial(DRCMELayer(3, k=6), targets=numbers),
        partial(DRCMELayer(3, k=6, num_classes=30), targets=labels),
        lambda *points: sum(solve(*points, numbers)[:2]),
    ):
        output = call(queries, keys)
        results += (
            output,
            *torch.autograd.grad(output.cos().sum(), (queries, rho), materialize_grads=True),
        )
    return results


if __name__ == "__main__":
    teams.TEAM, lanes.has_lanes = Threads(), lambda tensor: False
    adversary.launch = lanes.launch = answer.launch = launch
    torch.save(answers(), sys.argv[1])
