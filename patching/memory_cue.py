"""When the memory agents see the cue, where they keep it, and whether patching it turns them.

Run it from the repository's root: python -m patching.memory_cue AGENTS_FOLDER
"""

import sys
from pathlib import Path

import mechrl
from tests.support.dt import load_dt

# The cue is in view, nothing happens, and the agent turns.
STEPS_PLAYED = (0, 2, 4)
EPISODES = 300
STREAM = ["hook_embed", "blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]


def turned(agent, rollout, site, step):
    """Play fresh episodes with `site` patched at one step from an episode with the other cue.

    For each real cue, how many episodes end at the object that does not match it, and of how many.
    """
    starts = mechrl.record(agent, steps=EPISODES, max_steps=1, sites=[], seed=1).concepts
    cue, layout = starts["cue_is_key"], starts["key_is_up"]
    known = rollout[rollout.step == step]
    fits = (known.concepts["cue_is_key"] != cue[:, None]) & (
        known.concepts["key_is_up"] == layout[:, None]
    )
    donors = agent.run_with_cache(known[fits.int().argmax(1)], sites=site)[1][site]

    def from_donor(rows, context):
        if agent.window is None or site == "obs":
            return donors[context.episode]
        rows[:, -1] = donors[context.episode, -1]  # The present observation's token.
        return rows

    patched = agent.edited(mechrl.Edit(site, from_donor, carry=True, when=range(step, step + 1)))
    played = mechrl.evaluate(patched, episodes=EPISODES, seed=1, max_steps=20)
    # Only reaching an object ends an episode this early, and only the wrong one pays nothing.
    wrong = ~played.cut & (played.returns == 0)
    return {
        name: f"{int(wrong[cue == value].sum())}/{int((cue == value).sum())}"
        for name, value in (("key", 1), ("ball", 0))
    }


for agent, sites in (
    (mechrl.load("memory-gru"), ["obs", "relu", "gru"]),
    (mechrl.load("memory-transformer"), ["obs", *STREAM]),
    (load_dt(Path(sys.argv[1])), ["obs", *STREAM]),
):
    rollout = mechrl.record(agent, steps=1200, sites=[])
    key, ball = mechrl.patching.episodes_by_concept(rollout, "cue_is_key", pairs=64)
    print(f"\n{agent.name}: share of the gap closed at steps 0 to {int(key.step.max())}")
    for direction, pair in (("ball into key", (ball, key)), ("key into ball", (key, ball))):
        traced = mechrl.patching.trace(agent, *pair, sites)
        for site in sites:
            shares = " ".join(f"{share:5.2f}" for share in traced.share(site))
            print(f"  {direction}  {site:<26}{shares}  found: {traced.steps(site)}")
    traced.save(Path(__file__).with_name(f"memory_cue_{agent.name.replace('-', '_')}.png"))
    for site in sites[:3]:
        for step in STEPS_PLAYED:
            counts = turned(agent, rollout, site, step)
            print(f"  {site} patched at step {step}: to the other object, by real cue, {counts}")
