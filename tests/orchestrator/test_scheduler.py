import itertools
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.scheduler import Group, MakePreview, Shape, Stage, State, StopGroup, Train, due_preview, schedule
from schemas.records import StagePlan

ONE, TWO = Shape(1), Shape(2)


def stage(name, shape=ONE, steps=30, per_job=10, **state):
    return Stage(name, StagePlan(steps=steps, steps_per_job=per_job, devices=shape.workers, threads=1), shape, **state)


def test_stages_that_fit_start_together():
    assert schedule(State(3, [stage("a", TWO), stage("b")])) == [Train(TWO, "a", 10), Train(ONE, "b", 10)]


def test_the_stage_furthest_behind_gets_the_only_group():
    stages = [stage("a", committed=10, group=1), stage("b", committed=3)]
    assert schedule(State(1, stages, [Group(1, ONE)])) == [Train(1, "b", 10)]


def test_only_the_uploading_group_continues_before_the_commit():
    stages = [stage("a", uploading=10, group=1)]
    assert schedule(State(2, stages, [Group(1, ONE), Group(2, ONE)])) == [Train(1, "a", 20), StopGroup(2)]
    assert schedule(State(2, stages, [Group(1, ONE, busy=True), Group(2, ONE)])) == []


def test_a_group_of_the_wrong_size_makes_room():
    stages = [stage("a", committed=10, group=1), stage("b", TWO)]
    assert schedule(State(2, stages, [Group(1, ONE)])) == [StopGroup(1)]


def test_a_preview_waits_for_the_commit_while_a_faster_stage_runs_ahead():
    stages = [stage("a", committed=20, group=1), stage("b", uploading=10, group=2)]
    state = State(2, stages, [Group(1, ONE), Group(2, ONE)], preview_every=1)
    assert schedule(state) == [Train(1, "a", 30)]
    stages[1].uploading, stages[1].committed = None, 10
    assert schedule(state) == [MakePreview(2, 1), Train(1, "a", 30)]


def test_a_stage_waits_for_its_group_to_finish_a_preview_although_there_is_room_for_another():
    stages, groups = [stage("a", committed=10, group=1)], [Group(1, ONE, busy=True)]
    assert schedule(State(2, stages, groups, preview_every=1, previewed_round=1, previewing=1)) == []


def test_jobs_measured_in_epochs_end_with_their_epochs():
    plan = StagePlan(steps=13, steps_per_job=Fraction(50, 16), devices=1, threads=1)
    assert [plan.end_of_round(round_) for round_ in range(1, 5)] == [4, 7, 10, 13]
    assert [plan.rounds_done(step) for step in (3, 4, 6, 7, 12, 13)] == [0, 1, 1, 2, 3, 4]


class Simulation:
    """Plays the backend, ending whatever is under way in an order that Hypothesis chooses."""

    def __init__(self, state):
        self.state, self.pending, self.previews, self.ids = state, [], [], itertools.count()

    def occupy(self, place):
        if isinstance(place, Shape):
            self.state.groups.append(Group(next(self.ids), place))
            place = self.state.groups[-1].id
        (group,) = [group for group in self.state.groups if group.id == place]
        assert not group.busy
        assert not group.closing
        group.busy = True
        return group

    def apply(self, action):
        group = self.occupy(action.group)
        if isinstance(action, StopGroup):
            group.busy, group.closing = False, True
            self.pending.append(lambda: self.state.groups.remove(group))
        elif isinstance(action, MakePreview):
            assert all(s.committed >= s.plan.end_of_round(action.round) for s in self.state.stages)
            self.previews.append(action.round)
            self.state.previewed_round, self.state.previewing = action.round, group.id
            self.pending.append(lambda: (setattr(group, "busy", False), setattr(self.state, "previewing", None)))
        else:
            (stage,) = [stage for stage in self.state.stages if stage.name == action.stage]
            assert group.shape.suits(stage.shape)
            assert not stage.busy
            assert stage.uploading is None or stage.group == group.id
            stage.busy, stage.group = True, group.id
            self.pending.append(lambda: self.end_job(stage, group, action.to_step))

    def end_job(self, stage, group, step):
        def commit():
            if stage.uploading == step:
                stage.committed, stage.uploading = step, None

        stage.committed, stage.uploading = stage.reached, step
        stage.busy = group.busy = False
        self.pending.append(commit)

    def settle(self):
        while actions := schedule(self.state):
            for action in actions:
                self.apply(action)
            assert sum(group.shape.slots for group in self.state.groups) <= self.state.capacity


@settings(max_examples=400)
@given(st.data())
def test_any_cascade_finishes_within_capacity_and_previews_every_round(data):
    shapes = st.builds(Shape, st.integers(1, 3), st.integers(1, 2))
    drawn = data.draw(st.lists(st.tuples(shapes, st.integers(1, 40), st.integers(3, 15)), min_size=1, max_size=4))
    stages = [stage(str(number), *values) for number, values in enumerate(drawn)]
    capacity = data.draw(st.integers(max(s.shape.slots for s in stages), 9))
    simulation = Simulation(State(capacity, stages, preview_every=data.draw(st.sampled_from([None, 1, 3]))))

    simulation.settle()
    while simulation.pending:
        simulation.pending.pop(data.draw(st.integers(0, len(simulation.pending) - 1)))()
        simulation.settle()

    assert all(stage.committed == stage.plan.steps for stage in stages)
    assert due_preview(simulation.state) is None
    assert simulation.state.groups == []
    rounds, every = [stage.rounds_done for stage in stages], simulation.state.preview_every
    assert simulation.previews == sorted(set(simulation.previews))
    if every:  # when a slow, short stage finishes, several rounds may end at once, and share a preview
        assert set(simulation.previews) >= {*range(every, min(rounds), every), max(rounds)}
    else:
        assert simulation.previews == []
