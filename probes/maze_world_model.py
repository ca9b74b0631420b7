"""What the bundled world model's state holds, and at which depth the next view appears.

Run it from the repository's root: python -m probes.maze_world_model
"""

from pathlib import Path

import torch

import mechrl
from mechrl import probes, training
from mechrl.zoo.fog.environment import STEPS
from mechrl.zoo.maze.layout import DOORS

HERE = Path(__file__).with_suffix("")
EPISODES, WINDOW, POSITION = 300, 8, ["mouse_x", "mouse_y"]
COLUMNS = ["site", "concept", "score", "low", "high", "shuffled", "untrained", "observation"]


def show(title, frame):
    print(f"\n{title}\n{frame.round(4).to_string(index=False)}")


def so_far(values):
    """The sum over each episode's earlier steps."""
    return (values.unflatten(0, (EPISODES, STEPS)).cumsum(1)).flatten(0, 1) - values


model = mechrl.load("maze-world-model")
walks = mechrl.record(model, steps=EPISODES * STEPS)

position = probes.fit(walks, POSITION)
position.save(f"{HERE}_position.png")
show("Position, in unseen mazes", position.to_frame()[COLUMNS])

# One observation cannot tell the position, so these controls are given a memory by hand.
inputs = torch.cat([walks.obs["observation"].flatten(1), walks.obs["action"]], dim=1)
window = torch.cat([walks.future(inputs, -back).nan_to_num() for back in range(WINDOW)], dim=1)
actions = so_far(walks.obs["action"])
by_hand = {
    "last 8 steps": window,
    "action counts": actions,
    "both": torch.cat([window, actions], 1),
}
labels = {name: walks.concepts[name] for name in POSITION}
controls = probes.fit(mechrl.Rollout.from_tensors(by_hand, walks.episode), labels)
show("Position, from hand-made memories", controls.to_frame()[COLUMNS[:5]])

doors = {"out of sight": {}, "never seen": {}}
for row, column in DOORS:
    in_view = ((labels["mouse_y"] - row).abs() <= 1) & ((labels["mouse_x"] - column).abs() <= 1)
    was_seen, is_shut = so_far(in_view.long()) > 0, walks.concepts["walls"][:, row, column]
    for name, counts in zip(doors, (was_seen & ~in_view, ~was_seen & ~in_view), strict=True):
        if len(walks.episode[counts].unique()) >= 30:
            doors[name][f"{row},{column}"] = is_shut.where(counts, torch.nan)
for name, shut in doors.items():
    frame = probes.fit(walks, shut, "memory", kind="regression", untrained=1).to_frame()
    show(
        f"Whether a door is shut, mean of {len(shut)} that are {name}",
        frame[COLUMNS[2:]].mean().to_frame().T,
    )

some = walks[: 100 * STEPS]
lens = probes.tuned_lens(some)
lens.save(f"{HERE}_lens.png")
untrained = probes.tuned_lens(mechrl.replay(model.untrained(), some), policy=some.outputs)
frame = lens.to_frame()[["site", "agreement", "explained", "explained_low", "explained_high"]]
show(
    "The prediction under the tuned lens", frame.assign(untrained=untrained.to_frame()["explained"])
)

eraser = probes.leace(some, "memory", POSITION)
errors = training.prediction_errors(model.edited(probes.Erase(eraser)), walks[len(some) :])
show("With the position erased from what the memory passes on", errors.to_frame())
