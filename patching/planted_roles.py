"""Whether `sharing_groups` finds planted roles among six agents, and none where there are none."""

import torch

import mechrl
from mechrl import training
from patching.arena import MOVES, Arena, q_network

AGENTS, ARENAS, SEEDS = 6, 8, range(200, 210)
# Each case has its number of roles, and the options of an agent's play by its role and its number.
CASES = {
    "two goals": (2, lambda role, _: {"goal": role}),
    "two goals, sparse reward": (2, lambda role, _: {"goal": role, "shaped": False}),
    "mirrored controls": (2, lambda role, _: {"mirrored": role}),
    "three roles": (3, lambda role, _: {"goal": role % 2, "mirrored": role // 2}),
    "no roles": (1, lambda *_: {}),
    "no roles, experts and novices": (1, lambda _, number: {"skill": number % 2}),
}


def play(steps, seed, goal=0, shaped=True, mirrored=False, skill=0.0):
    """Transitions of a policy that heads for its goal with the chance `skill`, or else at random."""
    env, rows = Arena(torch.full((ARENAS,), goal), seed, shaped, mirrored), []
    obs, episode = env._reset()["observation"], torch.arange(ARENAS)
    for _ in range(steps // ARENAS):
        best = ((obs.view(-1, 2, 2)[:, goal] * env.mirror) @ MOVES.T).argmax(1)
        action = best.where(torch.rand(ARENAS) < skill, torch.randint_like(best, len(MOVES)))
        after = env._step({"action": action})
        rows.append(
            (obs, action, after["reward"], after["observation"], after["terminated"], episode)
        )
        obs = env._reset({"_reset": after["done"]})["observation"]
        episode = episode + ARENAS * after["done"][:, 0]
    return training.Transitions(*map(torch.cat, zip(*rows, strict=True)))


def is_grouped_as_planted(case, steps, seed):
    """Each agent has a network of its own, with unrelated weights."""
    torch.manual_seed(seed)
    count, options = CASES[case]
    roles, agents, experience = torch.randperm(AGENTS) % count, {}, {}
    for number, role in enumerate(roles.tolist()):
        agents[str(number)] = mechrl.wrap(q_network(), torch.zeros(1, 4), outputs="q")
        experience[str(number)] = play(steps, AGENTS * seed + number, **options(role, number))
    found = training.sharing_groups(agents, experience, "3", seed=seed).values
    return torch.equal(found[:, None] == found, roles[:, None] == roles)


if __name__ == "__main__":
    for case in CASES:
        for steps in (1000, 8000) if "sparse" in case else (1000,):
            right = sum(is_grouped_as_planted(case, steps, seed) for seed in SEEDS)
            print(f"{case}, {steps} transitions each: {right} of {len(SEEDS)} right", flush=True)
