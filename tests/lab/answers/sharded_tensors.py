"""Answers to lesson 20, on sharded tensors."""

from answers import right, wrong
from lab.exercises.sharded_tensors import (
    place_an_mlp,
    predict_the_collective,
    standardize_the_columns,
)
from simulators import dist
from simulators.parallel import DTensor, Partial, Replicate, Shard, distribute_tensor

R, S0, S1 = Replicate(), Shard(0), Shard(1)
PREDICTED = predict_the_collective.solution

right(predict_the_collective)(PREDICTED | {"A": None, "B": "Reduce-scatter"})
right(predict_the_collective)(PREDICTED | {"C": dist.all_gather, "E": "all to all"})
wrong(predict_the_collective, "need all of the sum")(PREDICTED | {"B": "all_reduce"})
wrong(predict_the_collective, "every column of w")(PREDICTED | {"C": "nothing"})
wrong(predict_the_collective, "no more than those")(PREDICTED | {"E": "all_gather"})
wrong(predict_the_collective, "D has no answer yet")(PREDICTED | {"D": ...})
wrong(predict_the_collective, "A is 'broadcast'")(PREDICTED | {"A": "broadcast"})

right(place_an_mlp)(lambda: [(S0, R), (R, Shard(-1)), (R, Shard(-2))])
right(place_an_mlp)(lambda: ([Shard(-2), R], [R, S1], [R, S0]))
wrong(place_an_mlp, "100% of w1")(lambda: ([S0, S0], [R, R], [R, R]))
wrong(place_an_mlp, "100% of x")(lambda: ([R, R], [R, S1], [R, S0]))
wrong(place_an_mlp, "GELU needs finished sums")(lambda: ([S0, R], [R, S0], [R, S1]))
wrong(place_an_mlp, "needs 2 placements")(lambda: ([S0], [S1], [S0]))


@right(standardize_the_columns)
def by_the_mean_square(x):
    mean = x.sum(0) / len(x)
    return (x - mean) * ((x * x).sum(0) / len(x) - mean**2).rsqrt()


@right(standardize_the_columns)
def by_hand(x):
    def mean(block):
        return DTensor.from_local(block.sum(0), x.device_mesh, [Partial()]).full_tensor() / len(x)

    centred = x.to_local() - mean(x.to_local())
    block = centred / mean(centred**2).sqrt()
    return DTensor.from_local(block, x.device_mesh, x.placements, shape=x.shape)


@wrong(standardize_the_columns, "no rule for std")
def as_on_one_device(x):
    return (x - x.mean(0)) / x.std(0, unbiased=False)


@wrong(standardize_the_columns, "its own rows alone")
def locally(x):
    block = x.to_local()
    block = (block - block.mean(0)) / block.std(0, unbiased=False)
    return DTensor.from_local(block, x.device_mesh, x.placements)


@wrong(standardize_the_columns, "(?s)over the budget.*all_gather")
def gathers_everything(x):
    whole = x.full_tensor()
    whole = (whole - whole.mean(0)) / whole.std(0, unbiased=False)
    return distribute_tensor(whole, x.device_mesh, x.placements, src_data_rank=None)


@wrong(standardize_the_columns, "not by one less")
def unbiased(x):
    centred = x - x.mean(0)
    return centred / (centred.square().sum(0) / (len(x) - 1)).sqrt()


@wrong(standardize_the_columns, "Return a DTensor")
def returns_its_block(x):
    return by_the_mean_square(x).to_local()
