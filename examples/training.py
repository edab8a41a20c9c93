"""The training loop, which can stop and resume at any step."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from checkpoint import History, Settings
from common import InputError, handling, warmup_and_decay
from corpus import Corpus
from engines import Engine, OptimizerFactory
from memory import PeakMemory, return_freed_memory

SECONDS_BETWEEN_SAVES = 120
VALIDATIONS = 4


def train(
    name: str,
    create_model: Callable[[], nn.Module],
    create_optimizer: OptimizerFactory,
    corpus: Corpus,
    settings: Settings,
    device: torch.device,
    path: Path,
    engine_type: type[Engine] = Engine,
    memory: PeakMemory | None = None,
) -> tuple[nn.Module, History]:
    """Continues from the checkpoint at `path` if there is one, and leaves one there.

    The history's times and peak memory are those of whole steps, without validation and saving.
    """
    torch.manual_seed(settings.seed)
    engine = engine_type(create_model().to(device).train(), create_optimizer, settings)
    optimizer = engine.optimizer
    history = engine.restore(path)
    done = len(history.training_loss)
    if done == 0:
        history.validation_loss[0] = validate(engine, corpus)
    else:
        print(f"{name}: {path} has {done} of {settings.steps} steps done")

    return_freed_memory()
    saved_at = time.monotonic()
    progress = tqdm(
        desc=name,
        initial=done,
        total=settings.steps,
        unit="step",
        mininterval=1,
        disable=engine.rank > 0,
    )
    with progress, deferred_interrupt() as interrupted:
        for step in range(done + 1, settings.steps + 1):
            with measured(history, engine.device, memory):
                for group in optimizer.param_groups:
                    group["lr"] = settings.lr * warmup_and_decay(step, settings.steps)
                loss = accumulate_gradients(engine, corpus, step)
                engine.step()
                optimizer.zero_grad()

            history.training_loss.append(loss)
            last = step == settings.steps
            if last or step % math.ceil(settings.steps / VALIDATIONS) == 0:
                history.validation_loss[step] = validate(engine, corpus)
                require_finite(history.validation_loss[step], step)
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            progress.update()

            # Signals and clocks differ between ranks, which must all stop and save at one step.
            stopping = engine.mean(interrupted.is_set()) > 0
            is_due = engine.mean(time.monotonic() - saved_at) > SECONDS_BETWEEN_SAVES
            if last or stopping or is_due:
                history.state_bytes = state_bytes(optimizer)
                engine.save(path, history)
                return_freed_memory()
                saved_at = time.monotonic()
            if stopping:
                break
    if engine.mean(interrupted.is_set()) > 0:
        raise KeyboardInterrupt
    return engine.model, history


def accumulate_gradients(engine: Engine, corpus: Corpus, step: int) -> float:
    """Each rank takes its rows of the step's batch. Returns the whole batch's loss."""
    settings = engine.settings
    # Each optimizer, and a resumed run, draws the same batch and dropout at this step.
    torch.manual_seed(hash((settings.seed, step)))
    rows = corpus.random_batch(settings.batch_size).tensor_split(engine.size)[engine.rank]
    if engine.rank > 0:
        torch.manual_seed(hash((settings.seed, step, engine.rank)))
    # The engine averages over the ranks, which may not have equally many rows.
    share = len(rows) * engine.size / settings.batch_size
    loss = share * next_token_loss(engine.forward, rows.to(engine.device))
    whole_loss = engine.mean(loss.item())
    require_finite(whole_loss, step)
    engine.backward(loss)
    return whole_loss


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise InputError(f"the loss is {loss} at step {step}; try a smaller --lr")


def next_token_loss(model: nn.Module, batch: Tensor) -> Tensor:
    inputs, targets = batch[:, :-1], batch[:, 1:].contiguous()
    # A prepared model that computes its own loss never has to hold all the logits.
    if getattr(getattr(model, "module", model), "takes_shift_labels", False):
        loss: Tensor = model(inputs, labels=inputs, shift_labels=targets, use_cache=False).loss
        return loss
    output = model(inputs)
    logits = output if isinstance(output, Tensor) else output.logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


@torch.no_grad()
def validate(engine: Engine, corpus: Corpus) -> float:
    """Every rank reads all the rows, which are few."""
    model = engine.model.eval()
    batches = corpus.validation.to(engine.device).split(engine.settings.batch_size // engine.size)
    total = sum(len(batch) * next_token_loss(model, batch).item() for batch in batches)
    model.train()
    return engine.mean(total / len(corpus.validation))


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """What this rank holds."""
    values = [value for state in optimizer.state.values() for value in state.values()]
    values = [value.to_local() if hasattr(value, "to_local") else value for value in values]
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


@contextmanager
def measured(history: History, device: torch.device, memory: PeakMemory | None) -> Iterator[None]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    if memory is not None:
        memory.reset()
    began = time.perf_counter()
    yield
    synchronize(device)
    history.step_seconds.append(time.perf_counter() - began)
    if memory is not None and (peak := memory.read()) is not None:
        history.peak_bytes = max(peak, history.peak_bytes or 0)


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set the event, so that the step can finish.

    A second Ctrl-C raises. A second SIGTERM does not: a scheduler and torchrun may each send one.
    """
    interrupted = threading.Event()

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with handling(signal.SIGINT, defer), handling(signal.SIGTERM, defer):
        yield interrupted
