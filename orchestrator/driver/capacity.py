"""Handles stages that do not fit on the cluster: refuses them, or lets them wait and says what for."""

from collections import Counter
from collections.abc import Mapping, Sequence

from orchestrator.backends import Backend, Resources
from orchestrator.console.text import counted, duration
from orchestrator.scheduler import FreeResources, GroupShape, Pool, Stage
from schemas.errors import UsageError
from schemas.log import logger

_REMINDER_SECONDS = 300


def describe_need(shape: GroupShape, unit: str) -> str:
    typed = f" of type {shape.gpu_type}" if shape.gpu_type else ""
    others = " and ".join(f"{amount:g} '{name}'" for name, amount in shape.resources)
    return counted(shape.slots, unit) + typed + (f", with {others} for each worker" if others else "")


def describe_available(pools: Sequence[Pool], shape: GroupShape, resources: Resources) -> str:
    """Describes what the cluster has of the resources that the shape needs."""
    parts = [counted(sum(pool.slots for pool in pools), resources.unit)]
    if shape.gpu_type and pools:
        types = Counter[str]()
        for pool in pools:
            types[f"of type {pool.gpu_type}" if pool.gpu_type else "of no known type"] += pool.slots
        parts[0] += f" ({', '.join(f'{count} {kind}' for kind, count in types.items())})"
    for name, _ in shape.resources:
        amount = sum(pool.resources.get(name, 0) for pool in pools)
        parts.append(f"{amount:g} '{name}'" if amount else f"no '{name}'")
    return f"{resources.place} has {', and '.join(parts)}"


def check_stages_fit(stages: Sequence[Stage], pools: Sequence[Pool], resources: Resources) -> None:
    """Raises `UsageError` if a stage asks for more than a cluster that does not autoscale has."""
    for stage in stages:
        name, shape = stage.name, stage.shape
        if stage.finished or resources.autoscaling or FreeResources.without_other_jobs(pools).fits(shape):
            continue
        available = describe_available(pools, shape, resources)
        grows = "" if resources.local else " If the cluster adds nodes on demand, set `cluster.autoscaling: true`."
        if not shape.is_constrained:
            remedy = "Lower it, or use `devices: auto`."
            raise UsageError(f"stages.{name}.devices: {shape.workers} were asked for, but {available}. {remedy}{grows}")
        need = describe_need(shape, resources.unit)
        remedy = "Change its `devices`, `gpu_type` or `resources`."
        raise UsageError(f"stages.{name}: asks for {need}, but {available}. {remedy}{grows}")


class CapacityMonitor:
    """Watches the stages that wait for devices, and asks the autoscaler for more nodes."""

    def __init__(self, backend: Backend, timeout: float) -> None:
        """`timeout` limits the wait for nodes that have left a cluster that does not autoscale."""
        self._backend = backend
        self._timeout = timeout
        self._missing_since: dict[str, float] = {}
        self._logged: dict[str, tuple[str, float]] = {}
        self.waiting_for: dict[str, str] = {}

    def check(self, shapes: Mapping[str, GroupShape], running: Sequence[GroupShape], now: float) -> dict[str, str]:
        """Logs what the stages without a job wait for. Returns an error message for each that has timed out."""
        pools, resources = self._backend.pools(), self._backend.resources
        free, total = FreeResources(pools), FreeResources.without_other_jobs(pools)
        missing = [name for name, shape in shapes.items() if not total.fits(shape)]
        # An autoscaler counts the nodes that failed our checks, so it will not replace them.
        fault = self._backend.node_fault()
        may_grow = resources.autoscaling and not fault
        self._missing_since = {name: self._missing_since.get(name, now) for name in missing if not may_grow}
        self.waiting_for = {}
        timed_out = {}
        for name, shape in shapes.items():
            if free.fits(shape):
                self._logged.pop(name, None)
                continue
            need, available = describe_need(shape, resources.unit), describe_available(pools, shape, resources)
            if name not in missing:
                self._wait(name, f"{need}, while other jobs hold part of the cluster", now)
            elif may_grow:
                self._wait(name, f"the autoscaler to add {need}; {available}", now)
            elif now - self._missing_since[name] < self._timeout:
                self._wait(name, f"{need}, for up to {duration(self._timeout)}; {available}", now)
            else:
                remedy = fault or "Add nodes, lower its `devices`, or raise `cluster.wait_for_nodes`."
                timed_out[name] = f"it waited {duration(self._timeout)} for {need}, but {available}. {remedy}"
        if resources.autoscaling:
            self._backend.request_nodes(_next_request([*running, *shapes.values()], pools))
        return timed_out

    def _wait(self, name: str, what: str, now: float) -> None:
        self.waiting_for[name] = what
        logged, when = self._logged.get(name, ("", now))
        if logged != what or now - when > _REMINDER_SECONDS:
            self._logged[name] = what, now
            logger.info(f"'{name}' waits for {what}.")


def _next_request(shapes: list[GroupShape], pools: Sequence[Pool]) -> list[GroupShape]:
    """Returns a request that makes one more stage fit. An autoscaler ignores a request that it cannot grant whole."""
    shapes = sorted(shapes, key=lambda shape: shape.slots)
    if missing := [shape for shape in shapes if not FreeResources(pools).fits(shape)]:
        return missing[:1]
    together = (shapes[:count] for count in range(2, len(shapes) + 1))
    return next((requested for requested in together if not FreeResources(pools).allocate_all(requested)), [])
