"""Tests the real driver and scheduler on simulated clusters, which can be large and run for days."""

import itertools
import random

import pytest

from schemas.events import GroupEnded
from schemas.jobs import EvaluateJob, PreviewJob
from tests.simulation import Node, SimulatedCluster, imagen_like, nodes_of

HOUR = 3600


def stage(name, **settings):
    return {"name": name, "image_size": 64, "upsamples": None, "steps": 20_000, "batch_size": 240} | settings


def cluster_of(gpus, names="ab", **options):
    """Returns a cluster on which a stage takes an hour on 8 GPUs."""
    return SimulatedCluster(nodes_of(gpus, size=4), dict.fromkeys(names, 8 * HOUR / 20_000 / 240), **options)


def finished_at(cluster, name):
    last = max((version for version in cluster.versions if version.stage == name), key=lambda version: version.step)
    return last.started + last.train_seconds


def workers_over_time(cluster, name):
    return [count for count, _ in itertools.groupby(len(v.workers) for v in cluster.versions if v.stage == name)]


@pytest.mark.parametrize("gpus", [8, 24, 128, 1024])
def test_a_run_ends_within_5_percent_of_the_lower_bound(gpus):
    ratio, _ = imagen_like(gpus, hours=12, seed=0)
    assert 0.97 < ratio < 1.05  # speeds vary by 3%


def test_stages_finish_together_although_the_first_guess_is_wrong():
    cluster = SimulatedCluster(nodes_of(16), {"a": 0.024, "b": 0.006})
    cluster.train([stage("a"), stage("b")])
    assert workers_over_time(cluster, "a")[0] == 8
    assert abs(finished_at(cluster, "a") - finished_at(cluster, "b")) < 0.15 * cluster.finished  # at 8 each: 0.6


def test_nodes_that_join_are_used_and_a_lost_one_leaves_the_other_stage_running():
    cluster = cluster_of(8)
    cluster.after(HOUR / 4, lambda: cluster.nodes.extend(nodes_of(4)))
    cluster.after(HOUR / 2, lambda: cluster.nodes.extend(nodes_of(4)))
    cluster.train([stage("a"), stage("b")])
    assert [workers_over_time(cluster, name)[-1] for name in "ab"] == [8, 8]

    cluster = cluster_of(16)
    cluster.after(HOUR / 2, lambda: cluster.remove(cluster.nodes[0]))
    tracker = cluster.train([stage("a"), stage("b", devices=8)])
    assert [workers_over_time(cluster, name)[:2] for name in "ab"] == [[8, 4], [8]]
    assert [bool(cluster.said(f"{name}: a worker died")) for name in "ab"] == [True, False]
    assert [tracked.committed for tracked in tracker.values()] == [20_000, 20_000]


def test_stages_of_unequal_sizes_take_turns_and_keep_pace():
    cluster = cluster_of(8, "abc")
    cluster.train([stage("a", devices=8), stage("b", devices=6), stage("c", devices=3)], preview={})
    steps = dict.fromkeys("abc", 0)
    for version in cluster.versions:
        steps[version.stage] = version.step
        assert max(steps.values()) - min(steps.values()) <= 2000
    assert set(steps.values()) == {20_000}


@pytest.mark.parametrize("devices", [4, 8, "auto"])
def test_the_time_left_that_is_shown_comes_true(devices):
    cluster, shown = cluster_of(8), {}
    cluster.after(HOUR / 2, lambda: shown.update(cluster.display.time_left()))
    cluster.train([stage("a", devices=devices), stage("b", devices=devices, steps=10_000)])
    assert shown == pytest.approx({name: finished_at(cluster, name) - HOUR / 2 for name in "ab"}, rel=0.25)


def test_a_stage_that_comes_after_another_starves_no_third():
    cluster = cluster_of(4, "abc")
    cluster.train([stage("a", steps=5000, devices=4), stage("b", after="a", devices=4), stage("c", devices=4)])
    order = "".join(version.stage for version in cluster.versions)
    assert order.startswith("ac" * 5 + "bc" * 15)


def test_a_stage_that_is_far_ahead_in_rounds_still_gets_turns():
    cluster = SimulatedCluster(nodes_of(8), {"a": 0.0003, "b": 0.006, "c": 0.012})
    cluster.train([stage("a", devices=4), stage("b", devices=8, after="a"), stage("c", devices=4)])
    rounds = "".join(version.stage for version in cluster.versions if version.round).rpartition("a")[2]
    assert "cccc" not in rounds
    assert rounds.rpartition("c")[0].count("b") >= 8


def test_a_shortage_of_one_type_does_not_shrink_a_stage_on_another():
    cluster = SimulatedCluster([Node(1, "H"), *nodes_of(16)], dict.fromkeys("abc", 0.001))
    cluster.train([stage("a", gpu_type="H"), stage("b", gpu_type="H"), stage("c")])
    assert [workers_over_time(cluster, name) for name in "abc"] == [[1], [1], [16]]


def test_a_group_that_never_finds_its_devices_is_not_asked_for_for_ever():
    cluster = cluster_of(4)
    ended = GroupEnded(error="no room", unplaced=True)
    cluster.start_group = lambda number, _: cluster.after(20, lambda: cluster._outbox.append((number, ended)))
    assert "no room, 6 times in a row" in cluster.train([stage("a")])["a"].failure.message


def test_an_autoscaler_whose_nodes_are_unfit_is_not_waited_for_for_ever():
    cluster = cluster_of(0, autoscaling=True)
    cluster.after(HOUR, lambda: setattr(cluster, "fault", "The node x does not see /data."))
    assert cluster.train([stage("a")])["a"].failure.message.endswith("does not see /data.")
    assert cluster.finished == pytest.approx(HOUR + 600, abs=120)


def test_a_drain_loses_no_step():
    cluster = cluster_of(12)
    node = cluster.nodes[0]
    cluster.after(1000, lambda: cluster.drain(node))
    cluster.after(1030, lambda: cluster.remove(node))
    cluster.train([stage("a", devices=4), stage("b", devices=4)])
    (saved,) = [version for version in cluster.versions if version.round is None]
    assert saved.started + saved.train_seconds == pytest.approx(1000, abs=1)
    assert cluster.said("is being drained")
    assert not cluster.said("retry")


def test_the_watchdog_ends_a_hung_group_and_no_other():
    cluster = cluster_of(8)
    cluster.after(1000, lambda: setattr(cluster.groups[1], "hung", True))
    tracker = cluster.train([stage("a", devices=4, watchdog="5m"), stage("b", devices=4, watchdog="5m")])
    assert cluster.said("a: its workers reported nothing for 5m") == [pytest.approx(1300, abs=125)]
    assert len(cluster.starts) == 3
    assert [tracked.committed for tracked in tracker.values()] == [20_000, 20_000]


def crash_at_each_start(cluster, times):
    start_group, count = cluster.start_group, itertools.count(1)

    def start_and_crash(number, new):
        start_group(number, new)
        if new.shape.workers == 3 and (crash := times(next(count))):
            cluster.after(crash, lambda: number in cluster.groups and cluster.kill(cluster.groups[number]))

    cluster.start_group = start_and_crash


def test_retries_back_off_and_run_out_and_the_others_go_on():
    cluster = cluster_of(8, "abc")
    crash_at_each_start(cluster, lambda _: 1)
    tracker = cluster.train([stage("a", devices=3, retries=8), stage("b", devices=4), stage("c", after="a")])
    starts = [when for when, workers in cluster.starts if workers == 3]
    pauses = [later - earlier - 1 for earlier, later in itertools.pairwise(starts)]
    assert all(0 <= pause - least <= 60 for pause, least in zip(pauses, [0, 5, 10, 20, 40, 80, 160, 300], strict=True))
    assert "a worker died, 9 times in a row" in tracker["a"].failure.message
    assert "comes after 'a'" in tracker["c"].failure.message
    assert tracker["b"].committed == 20_000


def test_the_retry_count_is_reset_by_progress():
    cluster = cluster_of(8)
    crash_at_each_start(cluster, lambda count: 1 if count % 2 else 1500)
    tracker = cluster.train([stage("a", devices=3, retries=2)])
    assert len(cluster.said("retry")) > 10
    assert tracker["a"].committed == 20_000


def test_a_stage_waits_a_while_for_a_lost_node():
    def run(replaced_after):
        cluster = cluster_of(8)
        cluster.after(1000, lambda: cluster.remove(cluster.nodes[0]))
        cluster.after(1000 + replaced_after, lambda: cluster.nodes.append(Node(4)))
        tracked = cluster.train([stage("a", devices=8)])["a"]
        assert cluster.said("'a' waits for 8 GPUs, for up to 10m 00s; the cluster has 4 GPUs")
        return tracked

    assert run(replaced_after=500).committed == 20_000
    assert "it waited 10m 00s for 8 GPUs, but the cluster has 4 GPUs" in run(replaced_after=800).failure.message


def test_on_an_autoscaling_cluster_a_stage_waits_as_long_as_it_takes_and_asks_for_nodes():
    cluster, requests = cluster_of(4, autoscaling=True), []
    cluster.after(5 * HOUR, lambda: (requests.extend(cluster.requested), cluster.nodes.append(Node(8, "H100"))))
    tracker = cluster.train([stage("a", devices=8, gpu_type="H100"), stage("b")])
    assert [(shape.workers, shape.gpu_type) for shape in requests] == [(8, "H100")]
    assert len(cluster.said("'a' waits for the autoscaler to add 8 GPUs of type H100")) > 10
    assert finished_at(cluster, "b") < 3 * HOUR
    assert tracker["a"].committed == 20_000


@pytest.mark.parametrize("seed", range(12))
def test_with_random_failures_no_gpu_is_given_out_twice_and_the_run_ends(seed):
    rng = random.Random(seed)
    gpus = rng.choice([8, 16, 64, 256, 1024])
    nodes = nodes_of(gpus // 2, 4, gpu_type="A") + nodes_of(gpus // 2, 4, gpu_type="B")
    cluster = SimulatedCluster(nodes, {name: rng.uniform(1, 3) * gpus / 8e4 / 2.048 for name in "abcd"}, seed=seed)

    def inject_fault():
        node, group = rng.choice(cluster.nodes), rng.choice([*cluster.groups.values(), None])
        kind = rng.choice(["kill", "hang", "lose", "drain"])
        if kind == "kill" and group:
            cluster.kill(group)
        elif kind == "hang" and group:
            group.hung = True
        elif kind in ("lose", "drain") and not node.draining:
            notice = rng.uniform(0, 60)
            if kind == "drain":
                cluster.drain(node)
            cluster.after(notice if kind == "drain" else 0, lambda: cluster.remove(node))
            cluster.after(rng.uniform(60, 400), lambda: cluster.nodes.append(Node(node.gpus, node.gpu_type)))
        cluster.after(rng.uniform(400, 1200), inject_fault)

    cluster.after(100, inject_fault)
    stages = [
        stage(name, batch_size=2048, retries=30, watchdog="5m", gpu_type=rng.choice([None, None, "A", "B"]))
        | {"devices": rng.choice(["auto", "auto", rng.randint(gpus // 4, gpus // 2)])}
        for name in "abcd"
    ]
    stages[3]["after"] = rng.choice([[], ["a"], ["a", "c"]])
    tracker = cluster.train(stages, preview=rng.choice([None, {}]), evaluation=rng.choice([None, {}]))
    assert [(tracked.failure, tracked.committed) for tracked in tracker.values()] == [(None, 20_000)] * 4
    assert cluster.said("retry") or cluster.said("drained")


@pytest.mark.parametrize("seed", range(40))
def test_every_due_checkpoint_is_evaluated_and_early_stopping_does_not_depend_on_timing(seed):
    rng = random.Random(seed)
    costs = {name: rng.uniform(0.2, 5) / 2000 for name in "abc"}
    cluster = SimulatedCluster(nodes_of(rng.choice([2, 3, 8])), costs, transfer=rng.choice([1, 20, 300]), seed=seed)
    stages = [
        stage(name, image_size=size, upsamples=source, devices=rng.choice([1, 2, "auto"]))
        for name, size, source in (("a", 32, None), ("b", 64, "a"), ("c", 32, None))
    ]
    every, stops, metric = rng.choice([1, 3]), rng.choice(["stage", "run"]), rng.choice(["psnr", "cascade_fid"])
    stages[1]["early_stopping"] = {"metric": metric, "patience": 2, "stops": stops}
    stages[2]["after"] = rng.choice([[], [], ["b"]])
    cluster.after(
        rng.uniform(100, 1500), lambda: cluster.groups and cluster.kill(rng.choice([*cluster.groups.values()]))
    )
    cluster.train(stages, preview=rng.choice([None, {}, {"every": 1}]), evaluation={"every": every, "metrics": ["fid"]})

    end = 3 * every * 1000
    others = [20_000, 20_000] if stops == "stage" else [end, 0 if stages[2]["after"] else end]
    assert [cluster.step_of(name) for name in "bac"] == [end, *others]
    due = [(version.stage, version.step, kind) for version in cluster.versions for kind in version.due]
    assert sorted((found.stage, found.step, found.kind) for found in cluster.evaluations) == sorted(due)


def test_evaluations_that_kill_their_workers_are_given_up_and_training_ends(monkeypatch):
    cluster = cluster_of(4, "a")
    send = cluster.send
    monkeypatch.setattr(
        cluster,
        "send",
        lambda n, job: cluster.kill(cluster.groups[n]) if isinstance(job, EvaluateJob) else send(n, job),
    )
    tracker = cluster.train([stage("a", retries=0, early_stopping={})], evaluation={"every": 1})
    assert (tracker["a"].failure, tracker["a"].committed) == (None, 20_000)
    assert len(cluster.said("during 3 evaluations in a row")) == 1


def idle_seconds(cluster, name):
    """Returns the pauses between the stage's jobs."""
    jobs = [version for version in cluster.versions if version.stage == name]
    return [later.started - job.started - job.train_seconds for job, later in itertools.pairwise(jobs)]


def test_no_stage_waits_for_an_upload_to_be_evaluated_previewed_or_stopped_early():
    cluster = cluster_of(16, transfer=100, jitter=0)
    stages = [stage(name, devices=8, early_stopping={"patience": 50, "stops": "run"}) for name in "ab"]
    cluster.train(stages, preview={"every": 1}, evaluation={"every": 1})
    assert max(idle_seconds(cluster, "a") + idle_seconds(cluster, "b")) == pytest.approx(10 + 10)
    assert [round_ for round_, _ in cluster.previews] == list(range(1, 21))
    assert cluster.previews[-1] == (20, {"a": 20_000, "b": 20_000})


def test_a_run_that_stops_early_ends_with_a_preview_of_its_last_weights():
    cluster = cluster_of(16, transfer=100, preview=500)
    stopping = {"patience": 2, "stops": "run"}
    cluster.train([stage("a", devices=8, early_stopping=stopping), stage("b", devices=8)], preview={}, evaluation={})
    assert cluster.previews[-1] == (3, {"a": 3000, "b": 3000})


def test_jobs_span_rounds_while_uploads_are_slow_but_save_each_round_that_is_needed():
    cluster = cluster_of(8, transfer=49, jitter=0)
    settings = {"devices": 8, "steps": 6000, "steps_per_job": 150, "keep": {"every": 15}}  # a round takes 27 s
    cluster.train([stage("a", **settings)], evaluation={"every": 10})
    rounds = [version.round for version in cluster.versions]
    assert rounds == [1, 2, 4, 6, 8, 10, 12, 15, 17, 20, 22, 24, 26, 28, 30, 32, 34, 36, 38, 40]
    assert sum(idle_seconds(cluster, "a")[2:]) == pytest.approx(3 * 10)  # three validations

    cluster = cluster_of(8, transfer=49)
    cluster.train([stage("a", **settings | {"keep": {"best": "loss"}})], evaluation={"every": 10})
    assert len(cluster.versions) == 40


@pytest.mark.parametrize("seconds", [0.4, 10, 25])
def test_previews_thin_themselves_out_to_2_percent_of_the_time(seconds):
    cluster = cluster_of(8, transfer=1, preview=seconds)
    cluster.train([stage("a", devices=8)], preview={})
    rounds = [round_ for round_, _ in cluster.previews]
    assert (rounds[0], rounds[-1]) == (1, 20)
    assert min(0.01 * cluster.finished, 20 * seconds) <= len(rounds) * seconds <= 0.02 * cluster.finished


def test_previews_that_kill_their_workers_during_an_upload_do_not_keep_a_stage_from_ending(monkeypatch):
    cluster = cluster_of(4, "a")
    send = cluster.send
    monkeypatch.setattr(
        cluster, "send", lambda n, job: cluster.kill(cluster.groups[n]) if isinstance(job, PreviewJob) else send(n, job)
    )
    tracker = cluster.train([stage("a", steps=3000)], preview={"every": 1})
    assert (tracker["a"].failure, tracker["a"].committed) == (None, 3000)


@pytest.mark.parametrize(("steps", "expected"), [(2000, [4, 4]), (14_000, [4, 1]), (20_000, [1, 1])])
def test_only_a_run_that_is_too_short_for_two_previews_gets_smaller_ones(monkeypatch, steps, expected):
    cluster, jobs = cluster_of(8, transfer=1, preview=30), []
    send = cluster.send
    monkeypatch.setattr(cluster, "send", lambda number, job: (jobs.append(job), send(number, job)))
    trained = stage("a", devices=8, steps=steps) | {"sampling": {"steps": 25}}
    cluster.train([trained], preview={"count": 300})  # that is 30 s of work
    assert [job.reduction for job in jobs if isinstance(job, PreviewJob)] == expected
