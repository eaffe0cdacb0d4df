"""Answers that a student might give to the example project. `test_project.py` has their marks."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector

# Part 1.


class SumThenDivide(nn.Module):
    def __init__(self, module, bucket_bytes=None):
        super().__init__()
        self.module, self.ranks = module, dist.get_world_size()
        self.trained = [p for p in module.parameters() if p.requires_grad]
        self.start()

    def start(self):
        for tensor in self.module.state_dict().values():
            dist.broadcast(tensor, 0)

    def forward(self, tokens):
        return self.module(tokens)

    def finish_backward(self):
        for p in self.trained:
            dist.all_reduce(p.grad)
            p.grad = p.grad / self.ranks


class Sums(SumThenDivide):
    def finish_backward(self):
        for p in self.trained:
            dist.all_reduce(p.grad)


class NoBroadcast(SumThenDivide):
    def start(self):
        pass


class BroadcastsOnlyWhatIsTrained(SumThenDivide):
    def start(self):
        for p in self.trained:
            dist.broadcast(p.data, 0)


class BroadcastsInEveryStep(SumThenDivide):
    def forward(self, tokens):
        self.start()
        return self.module(tokens)


class UsesDDP(DDP):
    def finish_backward(self):
        pass


def uses_fsdp(module):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module)


# Part 2.


class KeepsItsBuffer(SumThenDivide):
    def __init__(self, module, bucket_bytes=None):
        super().__init__(module)
        sizes = [p.numel() for p in self.trained]
        self.flat = torch.empty(sum(sizes), device="cuda")
        self.pieces = self.flat.split(sizes)

    def finish_backward(self):
        for p, piece in zip(self.trained, self.pieces, strict=True):
            piece.copy_(p.grad.view(-1))
        dist.all_reduce(self.flat)
        self.flat /= self.ranks
        for p, piece in zip(self.trained, self.pieces, strict=True):
            p.grad.copy_(piece.view_as(p))


class NoCopyBack(SumThenDivide):
    def finish_backward(self):
        dist.all_reduce(parameters_to_vector(p.grad for p in self.trained), dist.ReduceOp.AVG)


class TwoCopies(SumThenDivide):
    def finish_backward(self):
        flat = parameters_to_vector(p.grad for p in self.trained)
        dist.all_reduce(flat)
        self.hand_back(flat / self.ranks, self.trained)

    def hand_back(self, flat, parameters):
        for p, piece in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            p.grad = piece.view_as(p)


class HalfPrecision(TwoCopies):
    def finish_backward(self):
        flat = parameters_to_vector(p.grad for p in self.trained).half()
        dist.all_reduce(flat, dist.ReduceOp.AVG)
        self.hand_back(flat.float(), self.trained)


# Part 3.


class FixedBuckets(TwoCopies):
    """As in PyTorch, the buckets are planned in advance, from the last parameter to the first."""

    def __init__(self, module, bucket_bytes=40e6):
        super().__init__(module)
        self.buckets, self.sent, self.ready = [[]], [], set()
        for p in reversed(self.trained):
            if self.buckets[-1] and sum(q.nbytes for q in [*self.buckets[-1], p]) > bucket_bytes:
                self.buckets.append([])
            self.buckets[-1].append(p)
            p.register_post_accumulate_grad_hook(self.hook)

    def hook(self, p):
        self.ready.add(p)
        for bucket in self.buckets[len(self.sent) :]:
            if not self.ready.issuperset(bucket):
                break
            flat = parameters_to_vector(q.grad for q in bucket).div_(self.ranks)
            self.sent.append((dist.all_reduce(flat, async_op=True), flat))

    def finish_backward(self):
        for (work, flat), bucket in zip(self.sent, self.buckets, strict=False):
            self.wait(work)
            self.hand_back(flat, bucket)
        self.forget()

    def wait(self, work):
        work.wait()

    def forget(self):
        self.sent, self.ready = [], set()


class NoWait(FixedBuckets):
    def wait(self, work):
        pass


class KeepsOldBuckets(FixedBuckets):
    def forget(self):
        pass


class CallForEachParameter(SumThenDivide):
    def __init__(self, module, bucket_bytes=None):
        super().__init__(module)
        self.works = []
        for p in self.trained:
            p.register_post_accumulate_grad_hook(self.hook)

    def hook(self, p):
        self.works.append(dist.all_reduce(p.grad, dist.ReduceOp.AVG, async_op=True))

    def finish_backward(self):
        while self.works:
            self.works.pop().wait()


# Part 4.


class AllReducesFirst:
    def __init__(self, parameters, optimizer_class, **options):
        self.trained, self.ranks = [p for p in parameters if p.requires_grad], dist.get_world_size()
        self.optimizer = optimizer_class(self.own(), **options)

    def own(self):
        return self.trained[dist.get_rank() :: self.ranks]

    def zero_grad(self):
        for p in self.trained:
            p.grad = None

    def step(self):
        for p in self.trained:
            dist.all_reduce(p.grad, dist.ReduceOp.AVG)
        self.optimizer.step()
        self.share()

    def share(self):
        for number, p in enumerate(self.trained):
            dist.broadcast(p.data, number % self.ranks)


class ReducesEachToItsOwner(AllReducesFirst):
    def step(self):
        for number, p in enumerate(self.trained):
            dist.reduce(p.grad, number % self.ranks, dist.ReduceOp.AVG)
        self.optimizer.step()
        self.share()


class BucketForEachOwner(AllReducesFirst):
    """Each rank owns whole parameters, which travel together."""

    def own(self):
        self.shares = [[] for _ in range(self.ranks)]
        for p in sorted(self.trained, key=torch.numel, reverse=True):
            min(self.shares, key=lambda share: sum(map(torch.numel, share))).append(p)
        return self.shares[dist.get_rank()]

    def step(self):
        for owner, share in enumerate(self.shares):
            self.send(
                [p.grad for p in share], partial(dist.reduce, dst=owner, op=dist.ReduceOp.AVG)
            )
        self.optimizer.step()
        for owner, share in enumerate(self.shares):
            self.send([p.data for p in share], partial(dist.broadcast, src=owner))

    def send(self, tensors, collective):
        collective(flat := parameters_to_vector(tensors))
        for x, piece in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
            x.copy_(piece.view_as(x))


class SlicesWithNoPadding(AllReducesFirst):
    def own(self):
        self.slices = [p.data.view(-1).chunk(self.ranks)[dist.get_rank()] for p in self.trained]
        return self.slices

    def step(self):
        for p, own in zip(self.trained, self.slices, strict=True):
            own.grad = torch.empty_like(own)
            dist.reduce_scatter_single(own.grad, p.grad.view(-1), dist.ReduceOp.AVG)
            p.grad = None
        self.optimizer.step()
        for p, own in zip(self.trained, self.slices, strict=True):
            dist.all_gather_single(p.data.view(-1), own)


class NeverShares(AllReducesFirst):
    def share(self):
        pass


class NotSharded(NeverShares):
    def own(self):
        return self.trained


class ClearsOnlyItsOwn(AllReducesFirst):
    def zero_grad(self):
        self.optimizer.zero_grad()


class OnTheCPU(AllReducesFirst):
    def own(self):
        return [p.detach().cpu() for p in super().own()]


def uses_zero(parameters, optimizer_class, **options):
    return ZeroRedundancyOptimizer(parameters, optimizer_class, **options)
