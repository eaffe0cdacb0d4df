"""One program for the lab's `dist` and for PyTorch's. Under torchrun, it runs on gloo."""

import json
import sys
from datetime import timedelta
from pathlib import Path


def program(rank, dist):
    size, seen = dist.get_world_size(), {}
    last = size - 1
    gathered = [None] * size if rank == last else None
    dist.gather_object({"rank": rank, "text": "x" * 50 * rank}, gathered, dst=last)
    seen["gathered"] = gathered

    own = [None, "untouched"]
    dist.scatter_object_list(own, [list(range(7 * r)) for r in range(size)], src=last)
    seen["scattered"] = own

    if rank == 0:
        for peer in range(1, size):
            dist.send_object_list(["to", peer, None], dst=peer)
    else:
        objects = [0, 0, 0]
        seen["received"] = [dist.recv_object_list(objects, src=0), objects]
    dist.monitored_barrier(timeout=timedelta(seconds=60), wait_all_ranks=True)

    mine, groups = dist.new_subgroups(2 if size % 2 == 0 else size)
    seen["subgroups"] = [dist.get_process_group_ranks(mine), len(groups)]
    mine, groups = dist.new_subgroups_by_enumeration([sorted({last, 0}, reverse=True)])
    seen["enumerated"] = [mine and dist.get_process_group_ranks(mine), len(groups)]
    if mine:
        gathered = [None] * mine.size() if rank == 0 else None
        dist.gather_object(rank, gathered, group=mine, group_dst=0)
        seen["in a group"] = gathered
    return seen


if __name__ == "__main__":
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    me = torch.distributed.get_rank()
    Path(sys.argv[1], f"{me}.json").write_text(json.dumps(program(me, torch.distributed)))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
