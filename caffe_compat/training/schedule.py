"""The learning rate at each moment of a run."""

import logging
import math

from caffe_compat.schema.messages import Message

logger = logging.getLogger(__name__)


def progress(solver: Message, iteration: int, seconds: float = 0.0) -> float:
    """The share of the run that is done, by iterations or by the clock, whichever is further."""
    by_count = iteration / solver.max_iter if solver.max_iter else 0.0
    by_clock = seconds / solver.max_seconds if solver.max_seconds else 0.0
    return min(max(by_count, by_clock), 1.0)


def steps_taken(solver: Message, iteration: int) -> int:
    """How often "step" or "multistep" has lowered the rate."""
    if solver.lr_policy == "step":
        return int(iteration // solver.stepsize)
    taken, last = 0, -1
    for value in solver.stepvalue if solver.lr_policy == "multistep" else ():
        last = max(value, last + 1)  # Caffe takes at most one step an iteration
        taken += last <= iteration
    return taken


def learning_rate(solver: Message, iteration: int, done: float = 0.0, plateaus: int = 0) -> float:
    """`done` is the run's `progress`, and `plateaus` counts how often the validation loss has levelled off."""
    try:
        factor = _decay(solver, iteration, done, plateaus)
    except OverflowError:
        factor = math.inf
    if solver.warmup_iter:
        factor *= min((iteration + 1) / solver.warmup_iter, 1)
    elif solver.warmup_share:
        factor *= min(done / solver.warmup_share, 1)
    return float(solver.base_lr * factor)


def _decay(solver: Message, iteration: int, done: float, plateaus: int) -> float:
    match solver.lr_policy:
        case "step" | "multistep":
            return math.pow(solver.gamma, steps_taken(solver, iteration))
        case "exp":
            return math.pow(solver.gamma, iteration)
        case "inv":
            return math.pow(1 + solver.gamma * iteration, -solver.power)
        case "poly":
            return math.pow(1 - done, solver.power)
        case "sigmoid":
            return (1 + math.tanh(solver.gamma * (iteration - solver.stepsize) / 2)) / 2
        case "cosine":
            floor: float = solver.final_lr_ratio
            return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2
        case "plateau":
            return math.pow(solver.gamma, plateaus)
    return 1.0


def note_validation_loss(solver: Message, run: Message, loss: float) -> None:
    """Count a plateau in the RunState `run` once the loss has stopped falling."""
    if math.isinf(run.best_loss) or loss < run.best_loss - solver.plateau_threshold * abs(run.best_loss):
        run.best_loss, run.tests_since_best = loss, 0
        return
    run.tests_since_best += 1
    if run.tests_since_best >= solver.plateau_patience:
        run.plateaus += 1
        run.tests_since_best = 0
        logger.info("The validation loss has levelled off, so the rate is multiplied by %g", solver.gamma)
