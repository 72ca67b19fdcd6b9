"""One rank, from the run folder to the last step."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from launcher.data.corpus import Corpus
from launcher.data.samples import Samples
from launcher.engine.setup import join_ranks
from launcher.errors import RunFailure
from launcher.model.describe import describe
from launcher.model.source import read_saved_config
from launcher.plan.advice import out_of_memory_advice
from launcher.plan.plan import Plan
from launcher.plan.planner import make_plan
from launcher.render.deepspeed import deepspeed_config
from launcher.run_folder import RunFolder
from launcher.train.callbacks.saving import Saving
from launcher.train.callbacks.skips import SkipLimit
from launcher.train.callbacks.stopping import Stopping
from launcher.train.callbacks.tracking import Tracking
from launcher.train.callbacks.validation import Validation
from launcher.train.job import Job
from launcher.train.loop import train
from launcher.train.precision_report import report_precision
from launcher.train.progress import fresh_progress
from launcher.train.ranks import Ranks
from launcher.train.start import start
from launcher.train.watchdog import Watchdog

_COLLECTIVE_TIMEOUT_S = 24 * 3600  # the watchdog ends a hang, and can say where it is
_START_UP_S = 600  # nodes can be minutes apart in importing from a shared disk


def run(folder: RunFolder, signalled: threading.Event) -> None:
    """Trains until the budget is spent, the stop file appears or `signalled` is set on any rank."""
    with open_job(folder) as job:
        report_precision(job)
        _log_event(job, "start", steps=job.progress.pace.steps)
        with closing(Tracking(job)) as tracking, closing(Saving(job)) as saving:
            train(job, [Stopping(job, signalled), Validation(job), tracking, SkipLimit(job), saving])
            _log_event(job, "finish" if job.finished else "stop")
            job.watchdog.stop()  # W&B may take its time over the last rows


@contextmanager
def open_job(folder: RunFolder) -> Iterator[Job]:
    """The run as its next step finds it."""
    config, model_config = folder.read_config(), read_saved_config(folder.model_path)
    plan = make_plan(config, describe(config, model_config))
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    _check_launch(folder, plan, world_size)
    samples = Samples(
        Corpus(**folder.read_provenance()["corpus"]), config.data, config.train.seed, plan.shape.vocab_size
    )
    try:
        with Watchdog(folder, rank, world_size, config.cluster.timeout_s) as watchdog:
            with watchdog.allow(_START_UP_S):
                ranks = Ranks(join_ranks(config.hardware.device, _COLLECTIVE_TIMEOUT_S))
                from launcher.engine.build import build_engine  # DeepSpeed picks its device when first imported

                engine = build_engine(plan, model_config, ranks.device)
            with closing(engine):
                attempt = ranks.first(folder.attempt()) + 1
                job = Job(folder, plan, ranks, engine, samples, watchdog, fresh_progress(plan), attempt)
                start(job, model_config)
                yield job
    except torch.OutOfMemoryError as error:
        raise RunFailure(f"{str(error).splitlines()[0]}\n{out_of_memory_advice(plan)}") from error


def _check_launch(folder: RunFolder, plan: Plan, world_size: int) -> None:
    if world_size != plan.world_size:
        raise RunFailure(
            f"{world_size} workers were started, but the plan is for {plan.world_size}. Start that many, or "
            "`halfstep resume` with other cluster.nodes and cluster.gpus_per_node."
        )
    if json.loads(folder.deepspeed_path.read_bytes()) != deepspeed_config(plan):
        raise RunFailure(
            f"{folder.deepspeed_path} does not follow from config.yaml, so one of them would be ignored. "
            "Change settings with `halfstep resume RUN KEY=VALUE`, which writes both."
        )


def _log_event(job: Job, kind: str, **fields: int) -> None:
    if job.ranks.rank == 0:
        job.folder.log_event(kind, step=job.progress.step, **fields)
