"""Simulates a cluster on a virtual clock, under the real driver and scheduler. It checks that no GPU is shared."""

import heapq
import itertools
import math
import random
import uuid
from dataclasses import dataclass, field

from orchestrator.backends import Resources
from orchestrator.driver.capacity import CapacityMonitor
from orchestrator.driver.loop import Driver
from orchestrator.driver.stage_tracker import StageTracker
from orchestrator.driver.worker_groups import WorkerGroups
from orchestrator.scheduler import Pool
from orchestrator.startup.placement import plan_run
from orchestrator.status.early_stopping import early_stop_after
from schemas import events
from schemas.config.code import Code
from schemas.config.evaluation import RANKED
from schemas.config.loading import load_config
from schemas.jobs import EvaluateJob, StageSpec, TrainJob
from schemas.log import log_to
from schemas.records.checkpoints import Position, StepMetrics, VersionId, WorkerInfo
from schemas.records.run import Encoder, Start
from schemas.records.scores import Evaluation, Score
from tests.support import make_start
from workers.checkpoint.metadata import checkpoint_metadata
from workers.stages.cost import trace
from workers.store import RunStore

_MAX_POLL = 60
_PLAIN = {"preview": None, "evaluation": None}
_FOOTPRINTS = {}


@dataclass(eq=False)
class Node:
    gpus: int
    gpu_type: str = "A"
    draining: bool = False
    owners: dict = field(default_factory=dict)
    """This maps each GPU that is taken to its group."""


@dataclass
class Work:
    job: object
    from_step: int
    began: float
    step_seconds: float
    to_step: int = 0

    def step_at(self, now):
        return self.from_step + max(int((now - self.began) / self.step_seconds), 0)


@dataclass(eq=False)
class SimulatedGroup:
    id: int
    workers: int
    ready: bool = False
    stopped: bool = False
    hung: bool = False
    work: Work | None = None
    holds: dict = field(default_factory=dict)
    """This maps each stage to the checkpoint that the group saved last, and still has in memory."""
    uploads_until: dict = field(default_factory=dict)


class FakeDisplay:
    """Stands in for the display."""

    def __init__(self, clock):
        self.lines = []
        self.time_left = dict
        self._clock = clock

    def log(self, record):
        self.lines.append((self._clock(), record.getMessage()))

    def show(self, *arguments):
        self.time_left = arguments[-1]

    published = show


def _footprint(config, name):
    """Traces it as `train` does, with t5-small's captions, and only once for each network."""
    stage = config.stage(name)
    key = (stage.model.model_dump_json(), stage.image_size, stage.crop_size, stage.upsamples is None)
    if key not in _FOOTPRINTS:
        start = make_start(config)
        encoder = Encoder(source="t5", revision="0", dim=512, max_tokens=77)
        spec = StageSpec(start.model_copy(update={"encoder": encoder}), name)
        _FOOTPRINTS[key] = trace(spec, activations=False).footprint
    return _FOOTPRINTS[key]


class SimulatedCluster:
    """A simulated backend. `costs` gives each stage's true GPU-seconds per example, unknown to the driver."""

    name = "simulated"

    def __init__(self, nodes, costs, *, start=60, transfer=20, preview=10, jitter=0.03, seed=0, autoscaling=False):
        self.nodes = list(nodes)
        self.now = 0.0
        self.rng = random.Random(seed)
        self._costs, self._start, self._transfer, self._jitter = costs, start, transfer, jitter
        self._preview = preview
        self._nonces = itertools.count()
        gpus = sum(node.gpus for node in nodes)
        self.resources = Resources("cuda", "GPU", gpus, 8 * gpus, 64, True, local=False, autoscaling=autoscaling)
        self.groups = {}
        self.versions, self.starts, self.previews = [], [], []
        self._scores = []
        self.requested = ()
        self.fault = None
        self._agenda, self._outbox = [], []
        self._order = itertools.count()
        self.display = FakeDisplay(lambda: self.now)

    def train(self, stages, days=30, **settings):
        """Trains the stages to the end, and returns the driver's `TrackedStage` for each."""
        config = load_config({"store": "-", "data": {"path": "-"}, "stages": stages} | _PLAIN | settings)
        names = [stage.name for stage in config.stages]
        run_plan = plan_run(
            config.cascade(),
            names,
            dict.fromkeys(names, 1),
            dict.fromkeys(names),
            None,
            self.resources,
            self.pools(),
            footprints={name: _footprint(config, name) for name in names},
        )
        where = {"time": 0, "host": "", "pid": 1, "backend": "ray", "device": "cuda", "encoder": None, "dataset": "0"}
        start = Start(config=config.cascade(), plans=run_plan.plans, **where)
        store = RunStore.at(f"memory://{uuid.uuid4().hex}")
        tracker = StageTracker(store, start, run_plan, dict.fromkeys(names, 0))
        capacity = CapacityMonitor(self, config.cluster.wait_for_nodes)
        self._deadline = days * 86400
        with WorkerGroups(self, clock=lambda: self.now) as groups, log_to(self.display.log):
            Driver(store, start, Code(), tracker, groups, capacity, self.display).run(lambda: None)
            self.finished = self.now
        return tracker.all

    def after(self, seconds, action, group=None):
        """Schedules an action. If it belongs to a group, it is dropped once that group has ended or hung."""
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action, group))

    @property
    def evaluations(self):
        """The stored evaluations, which are those of committed checkpoints."""
        committed = {version.id for version in self.versions}
        return [found for found in self._scores if found.version in committed]

    def step_of(self, stage):
        return max((version.step for version in self.versions if version.stage == stage), default=0)

    def said(self, text):
        return [when for when, line in self.display.lines if text in line]

    # These methods inject faults.

    def kill(self, group, error="a worker died"):
        del self.groups[group.id]
        for node in self.nodes:
            node.owners = {gpu: owner for gpu, owner in node.owners.items() if owner is not group}
        self._emit(group, events.GroupEnded(error=error))

    def remove(self, node):
        for group in dict.fromkeys(node.owners.values()):
            self.kill(group)
        self.nodes.remove(node)

    def drain(self, node):
        node.draining = True
        for group in dict.fromkeys(node.owners.values()):
            self._emit(group, events.Draining(host="node"))

    # These methods implement `Backend`.

    def pools(self):
        kinds = sorted({node.gpu_type for node in self.nodes})
        return [Pool(k, sum(n.gpus for n in self.nodes if n.gpu_type == k and not n.draining), k) for k in kinds]

    def node_fault(self):
        return self.fault

    def request_nodes(self, shapes):
        self.requested = shapes

    def start_group(self, number, new):
        self.groups[number] = group = SimulatedGroup(number, new.shape.workers)
        assert sum(new.allocation.values()) == group.workers
        for kind, count in new.allocation.items():
            assert new.shape.gpu_type in (None, kind)
            nodes = [node for node in self.nodes if node.gpu_type == kind and not node.draining]
            free = [(node, gpu) for node in nodes for gpu in range(node.gpus) if gpu not in node.owners]
            assert len(free) >= count, "a GPU would be given out twice"
            for node, gpu in free[:count]:
                node.owners[gpu] = group
        self.starts.append((self.now, group.workers))
        self.after(self._start, lambda: self._become_ready(group), group)

    def send(self, number, job):
        if (group := self.groups.get(number)) is None:
            return
        assert group.work is None
        if isinstance(job, EvaluateJob):
            assert job.version in self.versions or job.version == group.holds[job.version.stage]
        elif not isinstance(job, TrainJob):
            in_memory = {name: v.step for name, v in group.holds.items() if v.id == job.newest.get(name)}
            self.previews.append((job.round, {name: self.step_of(name) for name in job.start.plans} | in_memory))
        if not isinstance(job, TrainJob):
            group.work = Work(job, 0, self.now, math.inf)
            self.after(
                10 if isinstance(job, EvaluateJob) else self._preview / job.reduction,
                lambda: self._end_job(group),
                group,
            )
            return
        assert not any(getattr(g.work and g.work.job, "stage", None) == job.stage for g in self.groups.values())
        stage, step = job.start.config.stage(job.stage), self.step_of(job.stage)
        early_stops = {
            found.stage: found.step for found in self.evaluations if early_stop_after(job.start.config, found)
        }
        assert all(self.step_of(other) == early_stops.get(other, job.start.plans[other].steps) for other in stage.after)
        at_hand = job.stage in group.holds and group.holds[job.stage].step >= step
        step_seconds = self._costs[job.stage] * math.ceil(stage.batch_size / group.workers)
        step_seconds *= self.rng.uniform(1 - self._jitter, 1 + self._jitter)
        if at_hand:
            group.work = Work(job, group.holds[job.stage].step, self.now, step_seconds)
        else:
            group.work = Work(job, step, self.now + self._transfer, step_seconds)
        self._end_at(group, min(job.to_step, group.work.from_step + math.ceil(stage.save_every / step_seconds)))

    def stop_group(self, number):
        if group := self.groups.get(number):
            group.stopped = True
            if group.work and isinstance(group.work.job, TrainJob):
                self._end_at(group, min(group.work.to_step, group.work.step_at(self.now) + 1))
            self._leave_if_done(group)

    def abort(self, number):
        self.after(5, lambda: number in self.groups and self.kill(self.groups[number]))

    def messages(self, timeout):
        assert self.now < self._deadline, "the run never ended"
        if not self._outbox:
            self.now = min(self._agenda[0][0] if self._agenda else math.inf, self.now + _MAX_POLL)
        while self._agenda and self._agenda[0][0] <= self.now:
            _, _, action, group = heapq.heappop(self._agenda)
            if group is None or (group.id in self.groups and not group.hung):
                action()
        for group in self.groups.values():
            if (work := group.work) and not group.hung and (step := work.step_at(self.now)) > work.from_step:
                self._emit(
                    group, events.Progress(stage=work.job.stage, step=step, loss=1, seconds_per_step=work.step_seconds)
                )
        messages, self._outbox = self._outbox, []
        return messages

    def _emit(self, group, event):
        self._outbox.append((group.id, event))

    def _become_ready(self, group):
        group.ready = True
        self._emit(group, events.GroupReady())
        self._leave_if_done(group)

    def _end_at(self, group, step):
        work = group.work
        work.to_step = step
        end = work.began + (step - work.from_step) * work.step_seconds
        end = max(end, group.uploads_until.get(work.job.stage, 0))  # a stage uploads one checkpoint at a time
        self.after(end - self.now, lambda: group.work is work and self._publish(group), group)

    def _publish(self, group):
        work, name = group.work, group.work.job.stage
        steps = work.to_step - work.from_step
        version = checkpoint_metadata(
            work.job.start,
            name,
            VersionId(number=len(self.versions) + 1, nonce=f"{next(self._nonces):x}"),
            None,
            Position(step=work.to_step),
            [StepMetrics(step=0, loss=None, grad_norm=None, lr=0)] * steps,
            precision="bf16",
            micro_batch_size=None,
            started=work.began,
            train_seconds=steps * work.step_seconds,
            workers=[WorkerInfo(host="", pid=0, gpu_ids=[])] * group.workers,
        )

        def commit():
            assert version.from_step == self.step_of(name)
            self.versions.append(version)
            self._emit(group, events.Committed(version=version))

        group.holds[name] = version
        group.uploads_until[name] = self.now + self._transfer
        self._emit(group, events.Uploading(stage=name, step=work.to_step, draft=version))
        self.after(self._transfer, commit, group)
        self._end_job(group)

    def _end_job(self, group):
        if isinstance(job := group.work.job, EvaluateJob):
            self._emit(group, events.Evaluated(evaluation=self._score(job)))
        group.work = None
        self._emit(group, events.JobEnded())
        self._leave_if_done(group)

    def _score(self, job):
        """Returns an evaluation whose score never improves on the first."""
        version, stopping = job.version, job.start.config.stage(job.version.stage).early_stopping
        name = stopping.metric if stopping and RANKED[stopping.metric] == job.kind else "other"
        earlier = [
            found.scores[0] for found in self.evaluations if (found.stage, found.kind) == (version.stage, job.kind)
        ]
        score = Score(name=name, data="", value=1, count=1).ranked(version.id, version.step, (earlier or [None])[-1], 0)
        about = {"stage": version.stage, "version": version.id, "step": version.step, "kind": job.kind, "workers": []}
        self._scores.append(Evaluation(scores=[score], start=1, started=0, finished=self.now, **about))
        return self._scores[-1]

    def _leave_if_done(self, group):
        if group.ready and group.stopped and group.work is None:
            end = max([self.now, *group.uploads_until.values()])
            self.after(end - self.now + 2, lambda: self.kill(group, error=None), group)


def nodes_of(gpus, size=8, **options):
    return [Node(min(size, gpus - first), **options) for first in range(0, gpus, size)]


def imagen_like(gpus, hours, seed, batch_size=2048):
    """Trains three stages whose work adds up to `hours` on all GPUs. Returns time / `hours`, and the restarts.

    Their shares of the work are random, up to 10 to 1, so the driver's first guess at them is wrong.
    """
    rng = random.Random(f"{gpus} {seed}")
    weights = {name: 10 ** rng.random() for name in ("base", "sr256", "sr1024")}
    steps = {name: rng.randrange(1500, 6000) * hours for name in weights}
    seconds = {name: weight / sum(weights.values()) * gpus * hours * 3600 for name, weight in weights.items()}
    cluster = SimulatedCluster(nodes_of(gpus), {n: seconds[n] / steps[n] / batch_size for n in weights}, seed=seed)
    stages = [
        {"name": "base", "image_size": 64, "model": {"preset": "imagen-64"}},
        {"name": "sr256", "image_size": 256, "model": {"preset": "imagen-256"}},
        {"name": "sr1024", "image_size": 1024, "crop_size": 256, "model": {"preset": "imagen-1024"}},
    ]
    tracker = cluster.train([stage | {"steps": steps[stage["name"]], "batch_size": batch_size} for stage in stages])
    assert all(tracked.committed == steps[name] for name, tracked in tracker.items())
    return cluster.finished / (hours * 3600), len(cluster.starts) - len(stages)
