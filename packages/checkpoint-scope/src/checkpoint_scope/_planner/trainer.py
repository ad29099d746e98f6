"""`fit_trainer`: planning for transformers' Trainer. This is the only module that knows the Trainer's attributes."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterable, Sized
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .._snapshot import Snapshot, random_states
from .batches import costliest_batch, tensors_of
from .budget import bytes_in
from .fit import To, make_plan
from .iteration import Iteration
from .plan import Plan

#: An allowance in bytes for the Trainer's own scalars, such as the summed loss, and its copies of random states.
_SMALL_ALLOCATIONS = 32 << 10


def fit_trainer(trainer: Any, *, peak: int | float | str, to: To = None, rows: Iterable[Any] | None = None) -> Plan:
    """Choose ops to recompute so that `trainer.train()` stays within a memory budget, and set that up on the model.

        checkpoint_scope.fit_trainer(trainer, peak="20GiB")
        trainer.train()

    It plans for the largest batch that the data set can produce, with the Trainer's own loss, precision, optimizer and
    gradient accumulation. It sets `model.config.use_cache` to False, because training has no use for a key-value cache.
    Everything else is left as it was.

    Args:
        trainer: A `transformers.Trainer`. The plan is installed on `trainer.model`.
        peak: The budget, in bytes or as text such as `"6GiB"`. It covers all that training needs besides the model.
        to: The submodules in which ops may be recomputed, as for `fit`.
        rows: The rows from which to build the largest batch. By default every row of the training set is read. Pass the
            longest few rows if the set is huge. For a streaming data set, `rows` is required.

    Raises:
        BudgetError: If no plan meets the budget. Its attribute `floor` is a budget that would succeed.
        ValueError: If the Trainer has a setting that is not supported, such as DeepSpeed or gradient checkpointing.
    """
    if not any(base.__name__ == "Trainer" and hasattr(base, "training_step") for base in type(trainer).__mro__):
        raise TypeError(f"fit_trainer takes a transformers.Trainer, not {trainer!r}. For a loop of your own, use fit")
    budget, model = bytes_in(peak), trainer.model
    _check_settings(trainer)
    config = getattr(model, "config", None)
    configs = {id(each): each for each in (config, getattr(config, "text_config", None))}.values()
    caching: list[Any] = [each for each in configs if getattr(each, "use_cache", False) is True]
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(random_states())
            stack.callback(Snapshot([trainer]).restore)
            for each in caching:
                each.use_cache = False
            step, iteration = _prepare(trainer, rows, stack)
            return make_plan(model, step, budget, to, iteration, roots=[trainer])
    except BaseException:
        for each in caching:
            each.use_cache = True
        raise


def _check_settings(trainer: Any) -> None:
    args, optimizer = trainer.args, str(trainer.args.optim).lower()
    own_checkpointing = getattr(args, "activation_checkpointing", False) or args.gradient_checkpointing
    by_hand = "Wrap the model yourself, and call fit on every rank"
    for is_set, setting, remedy in (
        (own_checkpointing, "gradient checkpointing", "Switch it off: the plan takes its place"),
        (args.torch_compile, "torch_compile", "Switch it off, and call block.compile() on each block"),
        (trainer.model_init is not None, "model_init", "train() would replace the model, so pass model= instead"),
        (args.auto_find_batch_size, "auto_find_batch_size", "Switch it off: the plan is for one batch size"),
        (args.n_gpu > 1, "several GPUs in one process", "Start one process for each, as torchrun does"),
        (trainer.is_deepspeed_enabled, "DeepSpeed", by_hand),
        (trainer.is_fsdp_enabled, "FSDP", by_hand),
        ("lomo" in optimizer or "layerwise" in optimizer, "an optimizer that updates in backward", "Use fit instead"),
    ):
        if is_set:
            raise ValueError(f"fit_trainer cannot plan for a Trainer with {setting}. {remedy}")


def _prepare(
    trainer: Any, rows: Iterable[Any] | None, stack: contextlib.ExitStack
) -> tuple[Callable[[], object], Iteration]:
    """Set up `trainer` as `Trainer.train` does before its first step. Return its training step and its `Iteration`.

    Changes to other objects than the Trainer, such as the model's `forward`, are undone when `stack` closes.
    """
    args, model, accelerator = trainer.args, trainer.model, trainer.accelerator
    loader = trainer.get_train_dataloader()
    batch = _costliest(loader, rows, args.train_batch_size, "training")
    optimizer = trainer.optimizer or trainer.create_optimizer()
    while hasattr(optimizer, "optimizer") and type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    trainer.current_gradient_accumulation_steps = micro_batches = args.gradient_accumulation_steps
    if accelerator.native_amp and not hasattr(model, "_original_forward"):
        _use_mixed_precision(model, accelerator, stack)

    def step() -> None:
        # Pass a copy, since the Trainer removes the labels from the batch that it is given.
        batches, items = trainer.get_batch_samples(iter([copy.copy(batch)]), 1, args.device)
        trainer.training_step(model, batches[0], items)

    evaluate, held = None, [tensor.nbytes for _, tensor in tensors_of(batch)]
    # While the loader fetches the batches for one optimizer update, plus one batch ahead, the batches of the previous
    # update are still in memory.
    held *= 2 * micro_batches + 1
    if trainer.eval_dataset is not None and (args.eval_strategy != "no" or args.eval_on_start):
        sets = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        batches = [
            _costliest(
                trainer.get_eval_dataloader(each),
                rows if _is_stream(each) else None,
                args.eval_batch_size,
                "evaluation",
            )
            for each in sets
        ]
        held += [tensor.nbytes for _, tensor in tensors_of(batches)] * 3
        evaluate = partial(_evaluate, trainer, batches)
    if args.device.type == "cpu" and isinstance(loader.dataset, Sized):
        held += [8 * len(loader.dataset)] * 2  # the shuffled int64 indices of the random sampler
    has_buckets = args.world_size > 1
    return step, Iteration([optimizer], micro_batches, [*held, _SMALL_ALLOCATIONS], evaluate, has_buckets)


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized)


def _costliest(loader: Any, rows: Iterable[Any] | None, size: int, purpose: str) -> Any:
    dataset = loader.dataset
    if rows is None:
        if _is_stream(dataset):
            raise ValueError(
                f"the {purpose} set is a stream, which fit_trainer cannot search for its costliest batch. "
                "Pass rows=, with enough of its longest rows to fill a batch"
            )
        return costliest_batch(map(dataset.__getitem__, range(len(dataset))), loader.collate_fn, size)
    # The Trainer drops the columns that the model does not take from a `datasets.Dataset`. Drop them from `rows` too.
    columns = getattr(dataset, "column_names", None)
    chosen = [{key: row[key] for key in columns if key in row} if columns else row for row in rows]
    return costliest_batch(chosen * -(-size // max(1, len(chosen))), loader.collate_fn, size)


def _use_mixed_precision(model: torch.nn.Module, accelerator: Any, stack: contextlib.ExitStack) -> None:
    """Wrap `model.forward` as `Accelerator.prepare` does: run it under autocast, and convert its results to float32."""
    forward, attributes = model.forward, vars(model)
    if "forward" in attributes:
        stack.callback(attributes.update, forward=forward)
    else:
        stack.callback(attributes.pop, "forward", None)

    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        with accelerator.autocast():
            return forward(*args, **kwargs)

    attributes["forward"] = importlib.import_module("accelerate.utils").convert_outputs_to_fp32(under_autocast)


def _evaluate(trainer: Any, batches: list[Any]) -> None:
    trainer.model.eval()
    for batch in batches:
        trainer.prediction_step(trainer.model, copy.copy(batch), prediction_loss_only=trainer.compute_metrics is None)
