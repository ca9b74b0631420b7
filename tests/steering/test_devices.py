"""Each method gives on another device what it gives on the CPU."""

import pytest

from mechrl import Project, Steer, steering, targets
from mechrl.steering.directions import acting_layers
from tests.support.twins import PLAY, assert_alike

pytestmark = pytest.mark.device


def direction(agent, steps, site):
    return steering.paired(agent, site, steps[:8], steps[8:16])


def folded(agent, steps, site):
    edited = agent.edited(Steer(direction(agent, steps, site)))
    return steering.state_dict(steering.fold(edited, steps))


def tuned(method, sets, **options):
    def job(agent, steps, site):
        cav = direction(agent, steps, site)
        return method(agent, cav, *[steps] * sets, **options)(steps).logits

    return job


def rank_one(agent, steps, site):
    action = 1 - int(steps.actions[0])
    edited = steering.rank_one(agent, "actor", steps[:1], action, steps)
    return steering.changes(agent, edited, steps)


JOBS = {
    "acting": lambda agent, steps, site: len(acting_layers(agent, steps)),
    "projection": lambda agent, steps, site: steering.sweep(
        agent, Project(direction(agent, steps, site), steps[site]), strengths=[1], **PLAY
    ),
    "search": lambda agent, steps, site: steering.search(
        agent, direction(agent, steps, site), None, [-30, 30], measure="obs[3]", goal="high", **PLAY
    ),
    "optimise": lambda agent, steps, site: steering.optimise(
        agent, steps, site, targets.value, steps=2
    ),
    "fold": folded,
    "p_clarc": tuned(steering.p_clarc, 1),
    "a_clarc": tuned(steering.a_clarc, 2, steps=2),
    "rr_clarc": tuned(steering.rr_clarc, 1, steps=2, labels=[0, 1] * 24),
    "rank_one": rank_one,
}
WITH_MEMORY = {"projection", "a_clarc"}


@pytest.mark.parametrize("job", JOBS)
def test_a_device_agrees_with_the_cpu(device, job, tmp_path):
    assert_alike(JOBS[job], job in WITH_MEMORY, device, tmp_path)
