"""The training loop, with its preemption handling, error detection and metric logging."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Collection, Generator, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import tqdm
from etils import epath

from latentvla_jax.data.batch import HostBatch
from latentvla_jax.layers.sharding import FlatParams
from latentvla_jax.training.checkpointing import (
    CheckpointManager,
    RestoredCheckpoint,
    read_latest_checkpoint,
    restore_train_state,
)
from latentvla_jax.training.initialization import create_initial_params
from latentvla_jax.training.labels import find_unlabeled_losses, select_validation_samples
from latentvla_jax.training.memory_estimate import get_device_capacity
from latentvla_jax.training.stages import Stage, drop_reference_params
from latentvla_jax.training.train_step import Metrics, pad_to_global_shape
from latentvla_jax.training.trainer import StageRuntime, Trainer
from latentvla_jax.utils import distributed
from latentvla_jax.utils.errors import InputError, Terminated
from latentvla_jax.utils.files import is_remote_path, write_atomically

log = logging.getLogger(__name__)

_FLUSH_INTERVAL_SECONDS = 30


class PreemptionHandler:
    """A context manager that defers SIGTERM and the first SIGINT, so that the job can save a checkpoint and exit.

    Until `has_unsaved_steps` is set, SIGINT raises KeyboardInterrupt immediately.
    """

    def __init__(self) -> None:
        self.has_unsaved_steps = False
        self._received_signals: set[int] = set()
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only the main thread can install handlers.
            self._previous_handlers[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._handle_signal)
            if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A script's background job ignores SIGINT.
                self._previous_handlers[signal.SIGINT] = signal.signal(signal.SIGINT, self._handle_signal)
        return self

    def __exit__(self, *exc_info: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def is_stop_requested(self) -> bool:
        return bool(self._received_signals)

    def make_exception(self, step: int) -> BaseException:
        """Returns the exception to raise once `step` is being saved. Another host may have received the signal."""
        if signal.SIGINT in self._received_signals:
            return KeyboardInterrupt()
        return Terminated(f"Stopped by SIGTERM, with step {step} saved. The same command resumes.")

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT:
            if signal_number in self._received_signals or not self.has_unsaved_steps:
                raise KeyboardInterrupt
            # The signal may have interrupted a logging call, so this writes directly to stderr.
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop immediately.\n")
        self._received_signals.add(signal_number)


@contextlib.contextmanager
def wrap_oom_errors() -> Iterator[None]:
    """Converts XLA's RESOURCE_EXHAUSTED error to an InputError that names the config keys to change."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(
            f"A device ran out of memory ({str(error).splitlines()[0]}). Resume with --config.remat_policy=full and "
            "--config.micro_batch_size=1, or run the `memory` command for further options."
        ) from error


@dataclasses.dataclass
class NonFiniteStepCounter:
    """The counts of steps that were skipped because their loss or gradient was not finite."""

    total_count: int = 0
    consecutive_count: int = 0

    @classmethod
    def from_json(cls, content: Mapping[str, int]) -> Self:
        return cls(content.get("total", 0), content.get("in_a_row", 0))

    def to_json(self) -> dict[str, int]:
        return {"total": self.total_count, "in_a_row": self.consecutive_count}

    def record_step(self, step: int, is_skipped: bool, max_consecutive: int) -> None:
        """Raises InputError once `max_consecutive` consecutive steps have been skipped."""
        self.total_count += is_skipped
        self.consecutive_count = self.consecutive_count + 1 if is_skipped else 0
        if is_skipped:
            log.warning("Skipped step %d: the loss or gradient is not finite (%d so far)", step, self.total_count)
        if self.consecutive_count >= max_consecutive:
            raise InputError(
                f"Training diverged: the {self.consecutive_count} steps up to step {step} were not finite. To continue "
                "with a lower learning_rate, export the last checkpoint and start a new run from it."
            )


class MetricLogger:
    """The writer of `metrics.jsonl` and the TensorBoard events. Only the coordinator (process 0) writes.

    Opening it at `step` deletes the rows of later steps, which training will repeat.
    """

    def __init__(self, workdir: epath.Path, step: int) -> None:
        self._path, self._event_writer = workdir / "metrics.jsonl", None
        self._lines: list[str] = []
        if not distributed.is_coordinator():
            return
        # Imported here because tensorboardX imports torch if it is installed, which takes over a second.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError):  # A killed process may have left a truncated line.
                if json.loads(line)["step"] <= step:
                    self._lines.append(line + "\n")
        write_atomically(self._path, "".join(self._lines))
        (workdir / "tensorboard").mkdir(exist_ok=True)
        # With `SummaryWriter`, one failed write terminates its thread, after which writes block indefinitely.
        self._event_writer = EventsWriter(os.fspath(workdir / "tensorboard" / "events"))
        self._event_writer.write_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))
        self._last_flush_time = time.time()

    def write(self, stage: str, step: int, values: dict[str, float]) -> None:
        """Appends one row. Non-finite values are written as null, because JSON cannot represent them."""
        if not self._event_writer:
            return
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        finite_values = {name: value for name, value in values.items() if math.isfinite(value)}
        self._lines.append(json.dumps({"stage": stage, "step": step} | dict.fromkeys(values) | finite_values) + "\n")
        if is_remote_path(self._path):  # Object storage does not support appending.
            self._path.write_text("".join(self._lines))
        else:
            with self._path.open("a") as file:
                file.write(self._lines[-1])
        scalars = [Summary.Value(tag=f"{stage}/{name}", simple_value=value) for name, value in finite_values.items()]
        self._event_writer.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))
        if time.time() > self._last_flush_time + _FLUSH_INTERVAL_SECONDS:
            self._event_writer.flush()
            self._last_flush_time = time.time()

    def close(self) -> None:
        if self._event_writer:
            self._event_writer.close()


def run_training_loop(trainer: Trainer, workdir: epath.Path, profile_steps: int = 0) -> FlatParams:
    """Runs the stages in order, starting after the latest checkpoint, and returns the final parameters.

    If any host receives SIGTERM or SIGINT, saves a checkpoint and raises.
    """
    start = read_latest_checkpoint(workdir / "checkpoints", trainer.mesh)
    if start:
        log.info("Resuming after step %d of %d", start.step, trainer.stages[-1].steps.stop)
    else:
        params = create_initial_params(trainer.experiment.method, trainer.config, trainer.mesh, trainer.trained_paths)
        start = RestoredCheckpoint(0, {}, params, None)
        del params
    with PreemptionHandler() as preemption:
        with (
            wrap_oom_errors(),
            CheckpointManager(workdir / "checkpoints") as checkpoints,
            contextlib.closing(MetricLogger(workdir, start.step)) as metric_logger,
        ):
            skipped_steps = NonFiniteStepCounter.from_json(start.metadata.get("skipped", {}))
            loop = _TrainLoop(
                trainer, checkpoints, metric_logger, skipped_steps, preemption, workdir / "profile", profile_steps
            )
            for stage in trainer.stages:
                if start.step < stage.steps.stop:
                    start = RestoredCheckpoint(stage.steps.stop, {}, loop.run_stage(stage, start), None)
        if distributed.all_reduce_any(preemption.is_stop_requested)():  # The signal arrived during the last save.
            raise preemption.make_exception(start.step)
    return start.params


@dataclasses.dataclass
class _TrainLoop:
    trainer: Trainer
    checkpoints: CheckpointManager
    metric_logger: MetricLogger
    skipped_steps: NonFiniteStepCounter
    preemption: PreemptionHandler
    profile_directory: epath.Path
    profile_steps: int

    def run_stage(self, stage: Stage, start: RestoredCheckpoint) -> FlatParams:
        """Runs the steps of `stage` after `start.step`, and returns the parameters."""
        config, completed_steps = self.trainer.config, start.step - stage.steps.start
        # Length buckets change the sample order, so a stage that started without them is resumed without them.
        use_buckets = not completed_steps or start.metadata.get("data", {}).get("bucketed", False)
        runtime = self.trainer.build_stage_runtime(stage, start.params, get_device_capacity(), use_buckets)
        train_step = runtime.train_step
        params = stage.add_reference_params(start.params, jnp.copy)
        state = (
            restore_train_state(start, train_step.state) if completed_steps else train_step.create_initial_state(params)
        )
        trainable, frozen = stage.split_params(params)
        _log_stage_summary(stage, runtime)
        experiment = self.trainer.experiment
        validation_samples = select_validation_samples(config, experiment, stage)
        validation_batch = self.trainer.build_validation_batch(stage, validation_samples) if validation_samples else {}
        unlabeled_losses = find_unlabeled_losses(experiment.method, stage, validation_samples)
        progress_bar = tqdm.tqdm(
            desc=stage.name,
            total=len(stage.steps),
            initial=completed_steps,
            unit="step",
            mininterval=1,
            disable=not distributed.is_coordinator(),
        )
        pending_metrics: list[tuple[int, Metrics]] = []
        last_log_step, last_log_time = start.step, time.perf_counter()
        with (
            progress_bar,
            contextlib.closing(self._iterate_local_batches(runtime, completed_steps)) as local_batches,
            contextlib.ExitStack() as profiler_stack,
        ):
            for step, local_batch in enumerate(local_batches, start=start.step + 1):
                get_stop_request = distributed.all_reduce_any(self.preemption.is_stop_requested)
                batch = runtime.prepare_batch(trainable | frozen, local_batch, step - stage.steps.start - 1)
                trainable, state, metrics = train_step(trainable, state, frozen, batch, step)
                self._drain_pending_metrics(stage, pending_metrics)  # Keeps the host at most one step ahead.
                pending_metrics.append((step, metrics))
                self.preemption.has_unsaved_steps = True
                progress_bar.update()
                self._update_profiler(profiler_stack, stage, step - start.step, metrics)
                is_last_step, should_stop = step == stage.steps.stop, get_stop_request()
                should_validate = bool(validation_batch) and (is_last_step or step % config.validate_every == 0)
                if is_last_step or should_validate or step == stage.steps.start + 1 or step % config.log_every == 0:
                    self._drain_pending_metrics(stage, pending_metrics)
                    throughput = (step - last_log_step) * stage.batch_size / (time.perf_counter() - last_log_time)
                    row = self._make_metrics_row(stage, step, metrics) | {"samples_per_second": throughput}
                    if should_validate:
                        losses = train_step.compute_validation_losses(trainable | frozen, validation_batch)
                        row |= _make_validation_row(losses, unlabeled_losses)
                    self.metric_logger.write(stage.name, step, row)
                    progress_bar.set_postfix(loss=f"{row['loss']:.4f}", refresh=False)
                    last_log_step, last_log_time = step, time.perf_counter()
                if is_last_step or should_stop or step % config.checkpoint_every == 0:
                    self._drain_pending_metrics(stage, pending_metrics)
                    metadata = self._make_checkpoint_metadata(runtime, step)
                    if is_last_step:
                        self.checkpoints.save(step, metadata, drop_reference_params(trainable | frozen))
                    else:
                        self.checkpoints.save(step, metadata, trainable | frozen, state)
                if should_stop:
                    raise self.preemption.make_exception(step)
                self.checkpoints.check_for_errors()
        return drop_reference_params(trainable | frozen)

    def _iterate_local_batches(self, runtime: StageRuntime, completed_steps: int) -> Generator[HostBatch, None, None]:
        dataset = runtime.data_loader.iterate_batches(
            completed_steps, self.trainer.config.data.threads, runtime.batch_sharder.local_indices
        )
        with contextlib.closing(iter(dataset)) as local_batches:
            for local_batch in local_batches:
                yield pad_to_global_shape(local_batch) if runtime.data_loader.buckets.index is None else local_batch

    def _drain_pending_metrics(self, stage: Stage, pending_metrics: list[tuple[int, Metrics]]) -> None:
        """Waits for the dispatched steps and counts the skipped ones. Skipping an entire stage is also an error."""
        max_consecutive = min(self.trainer.config.max_skipped_steps, len(stage.steps))
        while pending_metrics:
            step, metrics = pending_metrics.pop(0)
            self.skipped_steps.record_step(step, bool(metrics["skipped"]), max_consecutive)

    def _update_profiler(self, stack: contextlib.ExitStack, stage: Stage, steps_run: int, metrics: Metrics) -> None:
        """Starts a trace after the stage's first step, which compiles, and stops it `profile_steps` steps later."""
        if self.profile_steps and steps_run in (1, 1 + self.profile_steps):
            jax.block_until_ready(metrics)
            stack.close()
            if steps_run == 1:
                directory = self.profile_directory / stage.name
                log.info("Profiling %d steps into %s", self.profile_steps, directory)
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # Python tracing would slow the data loading threads.
                stack.enter_context(jax.profiler.trace(os.fspath(directory), profiler_options=options))

    def _make_metrics_row(self, stage: Stage, step: int, metrics: Metrics) -> dict[str, float]:
        row = {name: float(value) for name, value in metrics.items()}
        learning_rate = float(stage.schedule(step - stage.steps.start - 1))
        return row | {"skipped": self.skipped_steps.total_count, "learning_rate": learning_rate}

    def _make_checkpoint_metadata(self, runtime: StageRuntime, step: int) -> dict[str, Any]:
        """The two seeds and the step determine the sample order and the rounding noise."""
        config, stage = self.trainer.config, runtime.train_step.stage
        return {
            "stage": stage.name,
            "step": step,
            "data": {
                "seed": self.trainer.get_data_seed(stage),
                "samples": (step - stage.steps.start) * stage.batch_size,
                "bucketed": runtime.data_loader.buckets.index is not None,
            },
            "random": {"seed": config.seed},
            "skipped": self.skipped_steps.to_json(),
            "config": config.to_dict(),
        }


def _log_stage_summary(stage: Stage, runtime: StageRuntime) -> None:
    parameter_count = sum(leaf.size for leaf in runtime.train_step.trainable.values())
    log.info(
        f"{stage.name}: {parameter_count:,} parameters, {len(stage.steps)} steps of {stage.batch_size} in "
        f"{runtime.batch_sharder.micro_batch_shape[0]} micro-batch(es), "
        f"{len(runtime.data_loader.buckets.shapes)} length bucket(s), "
        f"remat {runtime.train_step.method.stack_config.remat_policy or 'off'}. Compiling"
    )


def _make_validation_row(losses: Metrics, unlabeled_losses: Collection[str]) -> dict[str, float]:
    """A loss without labels in the validation samples is NaN, and so is the total."""
    undefined_names = {*unlabeled_losses, "loss"} if unlabeled_losses else ()
    return {
        f"validation_{name}": math.nan if name in undefined_names else float(value) for name, value in losses.items()
    }
