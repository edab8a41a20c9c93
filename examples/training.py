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

import checkpoint
from checkpoint import History, Settings
from common import InputError, warmup_and_decay
from corpus import Corpus

MAX_GRAD_NORM = 1.0
SECONDS_BETWEEN_SAVES = 120
VALIDATIONS = 4

OptimizerFactory = Callable[[list[nn.Parameter], float], torch.optim.Optimizer]


def train(
    name: str,
    create_model: Callable[[], nn.Module],
    create_optimizer: OptimizerFactory,
    corpus: Corpus,
    settings: Settings,
    device: torch.device,
    path: Path,
) -> tuple[nn.Module, History]:
    """Continues from the checkpoint at `path` if there is one, and leaves one there."""
    torch.manual_seed(settings.seed)
    model = create_model().to(device).train()
    optimizer = create_optimizer(list(model.parameters()), settings.lr)
    history = checkpoint.restore(path, settings, model, optimizer)
    done = len(history.training_loss)
    if done == 0:
        history.validation_loss[0] = validate(model, corpus, settings, device)
    else:
        print(f"{name}: {path} has {done} of {settings.steps} steps done")

    saved_at = time.monotonic()
    progress = tqdm(desc=name, initial=done, total=settings.steps, unit="step", mininterval=1)
    with progress, deferred_interrupt() as interrupted:
        for step in range(done + 1, settings.steps + 1):
            # Each optimizer, and a resumed run, draws the same batch and dropout at this step.
            torch.manual_seed(hash((settings.seed, step)))
            loss = next_token_loss(model, corpus.random_batch(settings.batch_size).to(device))
            require_finite(loss.item(), step)
            loss.backward()
            for group in optimizer.param_groups:
                group["lr"] = settings.lr * warmup_and_decay(step, settings.steps)
            history.step_seconds.append(timed(optimizer.step, device))
            optimizer.zero_grad()

            history.training_loss.append(loss.item())
            last = step == settings.steps
            if last or step % math.ceil(settings.steps / VALIDATIONS) == 0:
                history.validation_loss[step] = validate(model, corpus, settings, device)
                require_finite(history.validation_loss[step], step)
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            progress.update()

            stopping = interrupted.is_set()
            if last or stopping or time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                history.state_bytes = state_bytes(optimizer)
                checkpoint.save(path, settings, model, optimizer, history)
                saved_at = time.monotonic()
            if stopping:
                break
    if interrupted.is_set():
        raise KeyboardInterrupt
    return model, history


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise InputError(f"the loss is {loss} at step {step}; try a smaller --lr")


def next_token_loss(model: nn.Module, batch: Tensor) -> Tensor:
    output = model(batch[:, :-1])
    logits = output if isinstance(output, Tensor) else output.logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def validate(model: nn.Module, corpus: Corpus, settings: Settings, device: torch.device) -> float:
    model.eval()
    batches = corpus.validation.to(device).split(settings.batch_size)
    total = sum(len(batch) * next_token_loss(model, batch).item() for batch in batches)
    model.train()
    return total / len(corpus.validation)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def timed(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    began = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - began


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the step can finish. A second one raises."""
    interrupted = threading.Event()

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, defer)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
