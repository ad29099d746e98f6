"""Building the `BudgetError` for a budget that cannot be met.

Its message lists what fills the memory and what would help.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from torch import nn

from .._report import format_size
from .budget import BudgetError
from .iteration import Part
from .records import Occupant, Role, Trace
from .trial import Trials

#: An output layer counts as a vocabulary only if it has more classes than this. Smaller logits cannot be told apart
#: from other tensors by their width.
_FEW_CLASSES = 1000
_LOGITS = "logits, and the tensors of the same size that the loss makes"
_KEPT = "results of the blocks that the program keeps, such as a key-value cache"
_COMPILED = "tensors of compiled code, in which a plan cannot act"
_OPAQUE = "tensors of the blocks that a scope cannot recompute, such as the results of custom kernels"
_OUTSIDE = "tensors made outside the blocks, such as masks and those of the loss"
_BETWEEN = "tensors made between the blocks and after them, by code that is not in the model's forward"
_UNSEEN = "allocations that torch's profiler did not report, such as those of another thread"
_REST = "what planning itself needs, and small allocations"
_FEWER_PARAMETERS = "Train fewer parameters, as with LoRA or frozen layers, or shard them with FSDP2."
#: The advice that the error gives for each kind of memory. Kinds that are not listed here get `_SMALLER_BATCH`.
_REMEDIES = {
    Part.GRADIENTS.value: _FEWER_PARAMETERS,
    Part.BUCKETS.value: _FEWER_PARAMETERS,
    Part.STATE.value: "Use an optimizer with less state, or train fewer parameters.",
    Part.UPDATE.value: "Use an optimizer with a fused kernel, such as AdamW(fused=True), or train fewer parameters.",
    Part.JOINT_UPDATE.value: "Make the optimizer with foreach=False or, if it has that option, with fused=True.",
    Part.EVALUATION.value: "Evaluate in smaller batches.",
    Part.FIRST_STEP.value: "Run one step before fit, if those tensors are to count as part of the model.",
    _LOGITS: "Compute the loss in chunks, as the manual's page on fit shows.",
    _KEPT: "Switch the cache off with use_cache=False, and do not have the model return hidden states or attentions.",
    _COMPILED: "Compile each block by itself, with block.compile(), instead of the whole model.",
    _OPAQUE: "Put the code that makes those tensors under torch.utils.checkpoint. `report()` says which they are.",
    _BETWEEN: "Move that code into the model's forward and call the model as model(...), or use a smaller batch.",
    _UNSEEN: "Keep other threads from using the device while fit runs.",
}
_SMALLER_BATCH = "Use a smaller batch. If you passed `to`, let it match more."


def describe_step(model: nn.Module, trials: Trials, trace: Trace, occupants: Iterable[Occupant]) -> Counter[str]:
    """Sum the bytes that are in use at the step's peak, grouped by the description that the error shows."""
    size_of = trials.allocator.largest_for
    forward_sizes = {allocation.size for allocation in trace.base if allocation.start < trace.backward}
    gradient_sizes = {size_of(parameter.nbytes) for parameter in model.parameters() if parameter.requires_grad}
    logit_sizes = set(map(size_of, _logit_sizes(model, trials)))
    is_all_compiled = trials.facts.runs_compiled_code and not trials.called
    found: Counter[str] = Counter()
    for role, block, size, allocation in occupants:
        family = "the model" if not block else f"the blocks {re.sub(r'(?<![^.])[0-9]+(?![^.])', '*', block)!r}"
        outlives_step = allocation is not None and allocation.end == trace.length - 1
        may_be_gradient = allocation is not None and size in gradient_sizes and block is None
        if allocation is not None and allocation.start == 0:
            found[_UNSEEN] += size
        elif may_be_gradient and (outlives_step or (role is Role.IN_BACKWARD and size not in forward_sizes)):
            found[Part.GRADIENTS.value] += size
        elif size in logit_sizes:
            found[_LOGITS] += size
        elif is_all_compiled:
            found[_COMPILED] += size
        elif role is Role.KEPT_BY_PROGRAM:
            found[_KEPT] += size
        elif role is Role.UNRECOMPUTABLE:
            found[_OPAQUE] += size
        elif block is not None:
            found[f"tensors {'for the backward' if role is Role.IN_BACKWARD else 'from the forward'} of {family}"] += (
                size
            )
        elif role is Role.IN_BACKWARD:
            found["gradients of activations, and other temporaries of backward"] += size
        else:
            found[_BETWEEN if trials.bypasses_model else _OUTSIDE] += size
    return found


def _logit_sizes(model: nn.Module, trials: Trials) -> set[int]:
    """Return the sizes in bytes of the step's tensors that look like logits: their last dimension is a vocabulary size.

    A vocabulary size is recognised as the row count of a weight matrix that has far more rows than any weight matrix
    has columns.
    """
    matrices = [parameter.shape for parameter in model.parameters() if parameter.dim() == 2]
    widest_input = max((columns for _, columns in matrices), default=0)
    vocabularies = {rows for rows, _ in matrices if rows > max(2 * widest_input, _FEW_CLASSES)}
    return {size for width, size in trials.facts.results if width in vocabularies}


def refusal(budget: int, floor: int, found: Mapping[str, int], trials: Trials) -> BudgetError:
    """Build the `BudgetError` for `budget`.

    `floor` is the lowest budget that `fit` can meet. `found` says what fills that memory, as bytes by description. Its
    total may differ from `floor`, and is adjusted here to match.
    """
    sizes = Counter(found)
    rest = floor - sizes.total()
    sizes[_REST if rest > 0 or not sizes else sizes.most_common(1)[0][0]] += rest
    occupants = {description: size for description, size in sizes.most_common() if size > 0}
    lines = [
        f"no plan keeps the step within {format_size(budget)}. "
        f"The lowest budget that fit can meet is {format_size(floor)} (peak={floor}), which is taken up by:",
        *(f"  {format_size(size):>10}  {description}" for description, size in occupants.items()),
    ]
    if trials.idle is not None:
        lines.append(f"Nothing could be recomputed in some blocks, which ran {trials.idle}.")
    if trials.no_second_calls is not None:
        lines.append(f"Calling layers a second time could save more, but failed with {trials.no_second_calls}")
    if not trials.called and not trials.facts.runs_compiled_code:
        lines.append(
            "No block of the model ran in a scope. Check that the step calls this very model, as model(...) and not "
            "model.forward(...)."
        )
    else:
        savings: Counter[str] = Counter()
        for description, size in occupants.items():
            savings[_REMEDIES.get(description, _SMALLER_BATCH)] += size
        helpful = [remedy for rank, (remedy, size) in enumerate(savings.most_common()) if not rank or 5 * size >= floor]
        lines += ["Raise the budget, or lower the floor:", *(f"- {remedy}" for remedy in helpful)]
    return BudgetError("\n".join(lines), budget, floor, occupants)
