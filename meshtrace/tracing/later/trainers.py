"""Has a trainer evaluate and save in the step at which its loop is cut short.

Otherwise neither would be checked in a job that does them rarely. An epoch's end may also need
them: Lightning's ``EarlyStopping`` raises if its metric has not been logged.
"""

import math
from datetime import timedelta
from typing import Any

from meshtrace._torch import frames

_PACKAGES = ("transformers", "lightning", "pytorch_lightning")


def running_trainer() -> Any:
    """Return the Hugging Face or Lightning trainer whose loop is running, or None."""
    running = (each for each in frames.outwards() if each.f_code.co_name in ("train", "fit"))
    owners = (frames.variables_of(each).get("self") for each in running)
    return next(filter(_package_of, owners), None)


def _package_of(trainer: object) -> str | None:
    kinds = (each for each in type(trainer).__mro__ if each.__name__ == "Trainer")
    packages = (each.__module__.partition(".")[0] for each in kinds)
    return next((each for each in packages if each in _PACKAGES), None)


def bring_forward(trainer: Any) -> bool:
    """Return whether there was anything to do. It is called before the step has been counted."""
    if _package_of(trainer) == "transformers":
        return _in_hugging_face(trainer)
    steps = trainer.estimated_stepping_batches
    steps = math.inf if steps == -1 else steps
    if trainer.global_step + 1 >= steps:
        return False
    return any([_validate_now(trainer, steps), _save_now(trainer, steps)])


def _in_hugging_face(trainer: Any) -> bool:
    """It does both in its own last step, however far apart they are meant to come."""
    args, state, control = trainer.args, trainer.state, trainer.control
    if (step := state.global_step + 1) >= state.max_steps:
        return False
    saves = args.save_strategy == "steps" and step < state.save_steps
    # The best checkpoint is one that was saved right after an evaluation.
    evaluates = args.eval_strategy == "steps" and (
        step < max(state.eval_steps, args.eval_delay)
        or (saves and state.save_steps % state.eval_steps == 0)
    )
    control.should_evaluate |= evaluates
    control.should_save |= saves
    return evaluates or saves


def _validate_now(trainer: Any, steps: float) -> bool:
    """Unless it has validated in this epoch, or never would."""
    if not (trainer.enable_validation and (batches := trainer.val_check_batch)):
        return False
    loop, epochs = trainer.fit_loop.epoch_loop, trainer.check_val_every_n_epoch
    batch = (loop.batch_idx if epochs else loop.total_batch_idx) + 1
    if batch >= batches and (trainer.current_epoch + 1) % (epochs or 1) == 0:
        return False
    if not _has_epochs(trainer, epochs or 1, steps, last_batch=batches):
        return False
    trainer.val_check_batch, trainer.check_val_every_n_epoch = batch, epochs and 1
    return True


def _save_now(trainer: Any, steps: float) -> bool:
    step, is_changed = trainer.global_step + 1, False
    for callback in trainer.checkpoint_callbacks:
        settings = vars(callback)
        if step < settings.get("_every_n_train_steps", 0) <= steps:
            settings["_every_n_train_steps"], is_changed = step, True
        if settings.get("_train_time_interval") is not None:
            settings["_train_time_interval"], is_changed = timedelta(0), True
        epochs = settings.get("_every_n_epochs", 0)
        if trainer.current_epoch + 1 < epochs and _has_epochs(trainer, epochs, steps, math.inf):
            settings["_every_n_epochs"], is_changed = 1, True
    return is_changed


def _has_epochs(trainer: Any, epochs: int, steps: float, last_batch: float) -> bool:
    """Return whether a job of so many steps gets that far. A stream is taken to end in time."""
    size = trainer.num_training_batches
    if size == math.inf:
        batches = last_batch if epochs == 1 and last_batch < math.inf else 0
    else:
        batches = (epochs - 1) * size + (size if last_batch == math.inf else last_batch)
    has_rounds = trainer.max_epochs == -1 or epochs <= trainer.max_epochs
    return has_rounds and batches <= steps * trainer.accumulate_grad_batches
