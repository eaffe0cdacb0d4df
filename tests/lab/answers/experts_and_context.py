"""Answers to lesson 19, on mixtures of experts and long context."""

import simulators as sim
from answers import right, wrong
from lab.exercises.experts_and_context import (
    dispatch_and_combine,
    merge_two_attentions,
    write_the_ring,
)
from simulators import dist
from simulators.nn import functional as F
from simulators.parallel import differentiable


def counts_of(choices):
    """How many tokens this rank sends to each rank, and how many it gets from each."""
    ranks = dist.get_world_size()
    table = sim.empty(ranks * ranks, dtype=sim.int64)
    dist.all_gather_into_tensor(table, F.one_hot(choices, ranks).sum(0))
    table = table.view(ranks, ranks)
    return table[dist.get_rank()].tolist(), table[:, dist.get_rank()].tolist()


def there_and_back(rows, choices, expert):
    to_each, from_each = counts_of(choices)
    arrived = differentiable.all_to_all_single(rows, from_each, to_each)
    return differentiable.all_to_all_single(expert(arrived), to_each, from_each)


@right(dispatch_and_combine)
def scatters_the_results(tokens, choices, expert):
    order, outputs = choices.argsort(), sim.empty_like(tokens)
    outputs[order] = there_and_back(tokens[order], choices, expert)
    return outputs


@right(dispatch_and_combine)
def uses_masks_and_lists(tokens, choices, expert):
    masks = [choices == rank for rank in range(dist.get_world_size())]
    leaving = [tokens[mask] for mask in masks]
    arrived = [sim.empty(count, tokens.size(1)) for count in counts_of(choices)[1]]
    dist.all_to_all(arrived, leaving)
    dist.all_to_all(leaving, [expert(rows) for rows in arrived])
    for mask, rows in zip(masks, leaving, strict=True):
        tokens[mask] = rows
    return tokens


@wrong(dispatch_and_combine, "the expert of its own rank")
def stays_at_home(tokens, choices, expert):
    return expert(tokens)


@wrong(dispatch_and_combine, "Undo the sort")
def leaves_them_sorted(tokens, choices, expert):
    return there_and_back(tokens[choices.argsort()], choices, expert)


@wrong(dispatch_and_combine, "sorted twice")
def sorts_again(tokens, choices, expert):
    return leaves_them_sorted(tokens, choices, expert)[choices.argsort()]


@wrong(dispatch_and_combine, "sent unsorted")
def never_sorts(tokens, choices, expert):
    return there_and_back(tokens, choices, expert)


@wrong(dispatch_and_combine, "Call the expert")
def forgets_the_expert(tokens, choices, expert):
    return scatters_the_results(tokens, choices, lambda rows: rows)


@wrong(dispatch_and_combine, "must go back to the rank")
def keeps_the_results(tokens, choices, expert):
    to_each, from_each = counts_of(choices)
    return expert(differentiable.all_to_all_single(tokens[choices.argsort()], from_each, to_each))


@wrong(dispatch_and_combine, "all_to_all")
def expects_as_many_as_it_sends(tokens, choices, expert):
    to_each, _ = counts_of(choices)
    return differentiable.all_to_all_single(tokens[choices.argsort()], to_each, to_each)


@wrong(dispatch_and_combine, "over the budget")
def sends_every_token_everywhere(tokens, choices, expert):
    ranks, rows = dist.get_world_size(), sim.arange(len(tokens))
    everywhere = sim.arange(ranks).repeat_interleave(len(tokens))
    outputs = there_and_back(tokens.repeat(ranks, 1), everywhere, expert)
    return outputs[choices * len(tokens) + rows]


@wrong(dispatch_and_combine, "as a tensor, and not None")
def forgets_to_return(tokens, choices, expert):
    scatters_the_results(tokens, choices, expert)


@right(merge_two_attentions)
def with_a_sigmoid(a, lse_a, b, lse_b):
    share = (lse_b - lse_a).sigmoid()[..., None]
    return a + share * (b - a), sim.stack([lse_a, lse_b]).logsumexp(0)


@right(merge_two_attentions)
def with_a_softmax(a, lse_a, b, lse_b):
    shares = sim.stack([lse_a, lse_b], -1).softmax(-1)
    lse = sim.maximum(lse_a, lse_b) + (-(lse_a - lse_b).abs()).exp().log1p()
    return [shares[..., :1] * a + shares[..., 1:] * b, lse]


def weighted(a, of_a, b, of_b):
    return (of_a[..., None] * a + of_b[..., None] * b) / (of_a + of_b)[..., None]


@wrong(merge_two_attentions, "(?s)about 200 and 200.*exp is infinite")
def leaves_the_logarithms(a, lse_a, b, lse_b):
    return weighted(a, lse_a.exp(), b, lse_b.exp()), (lse_a.exp() + lse_b.exp()).log()


@wrong(merge_two_attentions, "(?s)about 0 and 200.*Subtract the larger")
def subtracts_the_first(a, lse_a, b, lse_b):
    output, lse = leaves_the_logarithms(a, lse_a - lse_a, b, lse_b - lse_a)
    return output, lse + lse_a


@wrong(merge_two_attentions, "Add the maximum that you took off")
def forgets_what_it_subtracted(a, lse_a, b, lse_b):
    largest = sim.maximum(lse_a, lse_b)
    return leaves_the_logarithms(a, lse_a - largest, b, lse_b - largest)


@wrong(merge_two_attentions, "the plain mean")
def averages(a, lse_a, b, lse_b):
    return (a + b) / 2, (lse_a + lse_b) / 2


@wrong(merge_two_attentions, "not their logarithms")
def weighs_by_the_logarithms(a, lse_a, b, lse_b):
    return weighted(a, lse_a, b, lse_b), lse_a + lse_b


@wrong(merge_two_attentions, "the other's weight")
def swaps_the_weights(a, lse_a, b, lse_b):
    return with_a_sigmoid(a, lse_b, b, lse_a)


@wrong(merge_two_attentions, "multiplies the sums")
def adds_the_logarithms(a, lse_a, b, lse_b):
    return with_a_sigmoid(a, lse_a, b, lse_b)[0], lse_a + lse_b


@wrong(merge_two_attentions, "Keep the shape of lse_a")
def keeps_the_extra_axis(a, lse_a, b, lse_b):
    output, lse = with_a_sigmoid(a, lse_a, b, lse_b)
    return output, lse.unsqueeze(-1)


@wrong(merge_two_attentions, "so return that too")
def returns_the_output_alone(a, lse_a, b, lse_b):
    return with_a_sigmoid(a, lse_a, b, lse_b)[0]


def pass_on(tensors, way=1):
    """Start one hop round the ring, and return a function that waits for what arrives."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    arriving = [sim.empty_like(x) for x in tensors]
    ops = [dist.P2POp(dist.isend, x, (rank + way) % ranks) for x in tensors]
    ops += [dist.P2POp(dist.irecv, x, (rank - way) % ranks) for x in arriving]
    works = dist.batch_isend_irecv(ops)

    def wait():
        for work in works:
            work.wait()
        return arriving

    return wait


def merged(parts, merge=with_a_sigmoid):
    so_far = None
    for part in parts:
        so_far = merge(*so_far, *part) if so_far else part
    return so_far[0]


def visits(q, k, v, way=1):
    for _ in range(dist.get_world_size() - 1):
        wait = pass_on([k, v], way)
        yield F.attention_with_logsumexp(q, k, v)
        k, v = wait()
    yield F.attention_with_logsumexp(q, k, v)


@right(write_the_ring)
def merges_as_it_goes_the_other_way_round(q, k, v):
    return merged(visits(q, k, v, way=-1))


@right(write_the_ring)
def makes_one_hop_too_many_behind_the_last_block(q, k, v):
    parts = []
    for _ in range(dist.get_world_size()):
        wait = pass_on([k, v])
        parts.append(F.attention_with_logsumexp(q, k, v))
        k, v = wait()
    return merged(parts, with_a_softmax)


@wrong(write_the_ring, "(?s)over the budget.*before you attend to this one")
def waits_before_it_attends(q, k, v):
    parts = [F.attention_with_logsumexp(q, k, v)]
    for _ in range(dist.get_world_size() - 1):
        k, v = pass_on([k, v])()
        parts.append(F.attention_with_logsumexp(q, k, v))
    return merged(parts)


@wrong(write_the_ring, "only to its own keys")
def never_communicates(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@wrong(write_the_ring, "last block to arrive")
def stops_one_short(q, k, v):
    return merged(list(visits(q, k, v))[:-1])


@wrong(write_the_ring, "Pass on the one that has just arrived")
def sends_its_own_every_time(q, k, v):
    blocks = [(k, v), *(pass_on([k, v])() for _ in range(dist.get_world_size() - 1))]
    return merged(F.attention_with_logsumexp(q, *block) for block in blocks)


@wrong(write_the_ring, "values must travel")
def sends_only_the_keys(q, k, v):
    parts = []
    for _ in range(dist.get_world_size()):
        parts.append(F.attention_with_logsumexp(q, k, v))
        [k] = pass_on([k])()
    return merged(parts)


@wrong(write_the_ring, "plain mean of the blocks")
def averages_the_blocks(q, k, v):
    return sim.stack([output for output, _ in visits(q, k, v)]).mean(0)


@wrong(write_the_ring, "calls dist.all_gather")
def gathers_the_whole_sequence(q, k, v):
    keys, values = ([sim.empty_like(k) for _ in range(dist.get_world_size())] for _ in range(2))
    dist.all_gather(keys, k)
    dist.all_gather(values, v)
    return F.scaled_dot_product_attention(q, sim.cat(keys, -2), sim.cat(values, -2))


@wrong(write_the_ring, "Deadlock")
def sends_before_anybody_receives(q, k, v):
    dist.send(k, (dist.get_rank() + 1) % dist.get_world_size())
