"""How far to trust a prediction: the error on published steps, and what those did not cover."""

from simulators.engine.folded_matching import UNEQUAL_LINKS
from simulators.hardware import generation_like
from simulators.op_costs.figures import assumption_for, job_figures
from simulators.planning.layout import Layout
from simulators.planning.transformer import Transformer, config_of
from simulators.trace.run import Run

PUBLISHED_CARDS = "a100", "a100-40gb", "h100", "h200"  # the last has the chip of the third


def caveats_for(model: Transformer, layout: Layout, run: Run) -> list[str]:
    """Return a sentence on the error to expect, and one for each reason to expect more."""
    figures, gpu = job_figures(), run.topology.gpu
    unchecked = {
        f"the GPU {gpu.name!r}": gpu.name not in PUBLISHED_CARDS,
        "experts": model.experts,
    }
    sentences = [
        f"Expect an error of {figures.time_error:.0%} in time and {figures.memory_error:.0%} in "
        f"memory, as on published steps. The worst codebase was {figures.worst_time_error:.0%} off."
    ]
    if things := [thing for thing, applies in unchecked.items() if applies]:
        sentences.append(f"None of those steps had {' or '.join(things)}, so expect more here.")
    if (features := config_of(model).head_width) % 8:
        sentences.append(
            f"Tensor cores want multiples of 8, and a head has {features} features. Published "
            "steps with such heads took a third longer than predicted."
        )
    if model.sequence >= 4 * model.width and layout.attention == "flash" and not layout.fused:
        sentences.append(
            f"Without fused=True, attention takes {1 + figures.untuned_attention:.1f} times as "
            "long as its best kernel. That rests on few codebases, and matters at this length."
        )
    if model.experts and model.imbalance > 1 and layout.ep > 1:
        sentences.append(
            "When folded, the rank with the busiest experts stands for all, so the others' wait "
            "for it shows as compute."
        )
    if layout.dtype == "bf16" and generation_like(gpu).capability < (8, 0):
        sentences.append(f"The GPU {gpu.name!r} has no bfloat16, so train with dtype='fp16'.")
    if UNEQUAL_LINKS in run.notes:
        sentences.append(UNEQUAL_LINKS)
    if assumption := assumption_for(gpu):
        sentences.append(assumption)
    return sentences
