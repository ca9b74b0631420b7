"""Each method that runs the agent gives on another device what it gives on the CPU."""

import pytest
import torch

from mechrl import Site, probes, targets
from tests.support.twins import PLAY, assert_alike

pytestmark = pytest.mark.device

JOBS = {
    "amnesic": lambda agent, steps, site: probes.amnesic(agent, steps, site, "obs[2]", **PLAY),
    "tcav": lambda agent, steps, site: probes.tcav(
        agent, steps, site, "obs[2]", targets.value, groups=3
    ),
    "erase": lambda agent, steps, site: (
        agent.edited(probes.Erase(probes.leace(steps, site, "obs[2]")))(steps).logits
    ),
    "probe": lambda agent, steps, site: probes.fit(steps, "obs[2]", untrained=1).probe(
        site, "obs[2]"
    )(steps[site].to(agent.device)),
    "head_lens": lambda agent, steps, site: probes.head_lens(steps),
    "tuned_lens": lambda agent, steps, site: probes.tuned_lens(
        steps, policy=agent(steps), observation=False
    ),
    "prototypes": lambda agent, steps, site: probes.prototypes(steps, Site("actor")[0]),
    "maximise": lambda agent, steps, site: probes.maximise(
        steps, Site(site)[0], state="recorded", steps=3
    ),
    "cka": lambda agent, steps, site: probes.cka(steps, agent.untrained()),
    "dynamics": lambda agent, steps, site: probes.dynamics(
        {"a": agent}, steps, "obs[2]", untrained=1
    ),
    "labels": lambda agent, steps, site: (
        probes.sparse(steps, site, labels := steps.obs[:, 2].to(agent.device), controls=1).values,
        probes.cav(steps, site, labels).vector,
        probes.state_map(steps, site, labels).values,
        torch.tensor(probes.RidgeProbe(1.0).fit(steps[site].to(agent.device), labels).coef_),
    ),
}
WITH_MEMORY = {"tcav", "head_lens", "maximise", "cka"}


@pytest.mark.parametrize("job", JOBS)
def test_a_device_agrees_with_the_cpu(device, job, tmp_path):
    assert_alike(JOBS[job], job in WITH_MEMORY, device, tmp_path)
