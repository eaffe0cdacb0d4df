"""How a training step is divided between the GPUs, and whether it can be."""

from dataclasses import dataclass, fields, replace

from simulators import phrases
from simulators.errors import InvalidShape
from simulators.models import llama_config
from simulators.parallel.schedules import MOST_FORWARDS
from simulators.planning.transformer import Transformer, flag, positive
from simulators.tensors import dtypes

SHARDINGS = "none", "zero1", "zero2", "zero3"
DTYPES = {"bf16": dtypes.bfloat16, "fp16": dtypes.float16, "fp32": dtypes.float32}
CHOICES = {**llama_config.CHOICES, "sharding": SHARDINGS, "dtype": tuple(DTYPES)}
MOST_PASSES = 200_000  # layers × micro-batches


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a step is divided between the GPUs. Data parallelism takes those that are left.

    Neighbouring ranks form a tensor-parallel group. Then come context, data and pipeline
    parallelism, in that order, so the most talkative groups stay within a node.

    Attributes:
        tp: The ranks that split each matrix, except those of experts.
        pp: The stages of the pipeline, which runs 1F1B. The layers need not divide by them.
        cp: The ranks that split each sequence, with ring attention.
        ep: The neighbouring ranks that split the experts between them.
        virtual_stages: The chunks of the model on each stage, for the interleaved schedule.
        micro_batch: The sequences in one forward pass of one replica.
        global_batch: The sequences in a step. The default is a micro-batch for each stage of each
            replica.
        sharding: "none", or the stage of ZeRO. "zero1" shards the optimizer's state, "zero2" the
            gradients too, and "zero3" the parameters as well.
        sequence_parallel: Whether the tensor-parallel ranks split the sequence between matrices.
        recompute: What backward computes again. "none" and "full" mean no block and every block.
            "selective" means the scores of unfused attention. Flash attention stores none, so with
            it "selective" means every second block.
        attention: "flash", or "unfused", which stores the scores.
        fused: Whether the code is tuned as Megatron's or a compiler's is. Chains of elementwise ops
            are then one kernel, and a product adds its result straight into the gradients.
        overlap_tp: Whether tensor parallelism's collectives overlap with its products. By default
            they do in fused code with sequence parallelism.
        dtype: "bf16" or "fp16", with master weights in float32, or "fp32".

    Example:
        >>> print(sim.planning.Layout(tp=8, pp=4, global_batch=512, sharding="zero1"))
        tp=8, pp=4, global_batch=512, sharding='zero1'
    """

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    micro_batch: int = 1
    global_batch: int | None = None
    sharding: str = "none"
    sequence_parallel: bool = False
    recompute: str = "none"
    attention: str = "flash"
    fused: bool = False
    overlap_tp: bool | None = None
    dtype: str = "bf16"

    def __post_init__(self) -> None:
        own = vars(self)
        for name, value in own.items():
            if name in CHOICES:
                if value not in CHOICES[name]:
                    advice = phrases.choices(value, CHOICES[name])
                    advice += ' FSDP is "zero3", and DDP "none".' * (name == "sharding")
                    raise ValueError(f"There is no {name}={value!r}. {advice}")
            elif value is not None or name not in ("global_batch", "overlap_tp"):
                is_flag = name in ("sequence_parallel", "fused", "overlap_tp")
                own[name] = (flag if is_flag else positive)(value, name)

    def replicas(self, gpus: int) -> int:
        """Return the size of data parallelism on so many GPUs."""
        return gpus // (self.tp * self.pp * self.cp)

    def micro_batches(self, gpus: int) -> int:
        """Return how many micro-batches each replica has in a step."""
        if self.global_batch is None:
            return self.pp
        return self.global_batch // (self.replicas(gpus) * self.micro_batch)

    def __str__(self) -> str:
        values = ((each.name, getattr(self, each.name), each.default) for each in fields(self))
        return ", ".join(f"{name}={value!r}" for name, value, default in values if value != default)


def checked(model: Transformer, layout: Layout, gpus: int) -> Layout:
    """Return the layout with its batch filled in, or raise if it cannot run."""
    if problems := problems_of(model, layout, gpus):
        raise InvalidShape(
            f"This layout cannot run on {phrases.counted(gpus, 'GPU')}:{phrases.bullets(problems)}"
        )
    batch = layout.micro_batches(gpus) * layout.replicas(gpus) * layout.micro_batch
    return replace(layout, global_batch=batch)


def problems_of(model: Transformer, layout: Layout, gpus: int) -> list[str]:
    """Return a sentence for each reason why the layout is impossible."""
    tp, pp, cp, ep, chunks = layout.tp, layout.pp, layout.cp, layout.ep, layout.virtual_stages
    if gpus % (tp * pp * cp):
        return [f"tp={tp} × pp={pp} × cp={cp} is {tp * pp * cp:,}, which does not divide {gpus:,}."]
    replicas, micro_batches = layout.replicas(gpus), layout.micro_batches(gpus)
    pieces = (tp if layout.sequence_parallel else 1) * cp
    heads = "heads" if model.kv_heads == model.heads else "heads of keys and values (kv_heads)"
    rules = {
        f"tp={tp} does not divide the model's {model.kv_heads} {heads}.": (model.kv_heads % tp),
        f"tp={tp} is more than ffn_width={model.ffn_width} or vocabulary={model.vocabulary}.": (
            tp > min(model.ffn_width, model.vocabulary)
        ),
        f"global_batch={layout.global_batch} is no multiple of micro_batch={layout.micro_batch} × "
        f"the {replicas:,} data-parallel replicas.": (
            (layout.global_batch or 0) % (replicas * layout.micro_batch)
        ),
        f"pp={pp} × virtual_stages={chunks} is more than the model's {model.layers} layers, its "
        "embedding and its head.": pp * chunks > model.layers + 2,
        f"virtual_stages={chunks} needs a pipeline, but pp=1.": chunks > 1 and pp == 1,
        f"sequence={model.sequence} does not split into two chunks for each of cp={cp} ranks.": (
            cp > 1 and model.sequence % (2 * cp)
        ),
        f"sequence={model.sequence} does not split between tp={tp} × cp={cp} ranks.": (
            pieces > cp and model.sequence % pieces
        ),
        f"cp={cp} needs attention='flash'.": cp > 1 and layout.attention != "flash",
        f"ep={ep} does not divide the model's {model.experts} experts.": model.experts % ep,
        f"ep={ep} needs a model with experts, and this one has none.": ep > 1 and not model.experts,
        f"ep={ep} does not divide the {gpus // pp:,} ranks of a stage.": gpus // pp % ep,
        f"With experts, tp={tp} needs sequence_parallel=True.": (
            model.experts and tp > 1 and not layout.sequence_parallel
        ),
        f"{micro_batches:,} micro-batches of {model.layers} layers are too many to simulate. The "
        f"limits are {MOST_PASSES:,} passes through layers and {MOST_FORWARDS:,} through stages.": (
            micro_batches * model.layers > MOST_PASSES
            or micro_batches * pp * chunks > MOST_FORWARDS
        ),
    }
    return [problem for problem, applies in rules.items() if applies]
