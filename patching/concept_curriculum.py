"""Whether a concept curriculum speeds up SB3's PPO on tasks of which a few are hard."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from mechrl import training
from patching.training_arms import publish, run_arms

ARMS = ("curriculum", "uniform", "shuffled")
LAMPS, HALF_LENGTH, STEPS = 6, 2, 6
# The lamps whose parity says which end pays.
RULES = [(0,), (1,), (2,), (3,), (4,), (5,), (0, 1), (2, 3)]
TASKS = {"+".join(map(str, lamps)): {"rule": number} for number, lamps in enumerate(RULES)}
ENVS, ROLLOUT, PROBE_STEPS, SITE = 16, 1024, 128, "mlp_extractor.policy_net.3"
SETTINGS = {"learning_rate": 2e-3, "n_steps": ROLLOUT // ENVS, "batch_size": 256, "n_epochs": 4}
SETTINGS |= {"gamma": 0.9, "ent_coef": 0.01, "policy_kwargs": {"activation_fn": nn.ReLU}}


def observe(rule, lamps, place):
    """For one state, or for arrays of them."""
    parts = [np.eye(len(RULES))[rule], lamps, np.asarray(place)[..., None] / HALF_LENGTH]
    return np.concatenate(parts, axis=-1, dtype=np.float32)


class Corridor(gym.Env):
    """The agent starts in the middle, and sees the lamps, its place and which rule holds."""

    observation_space = gym.spaces.Box(-1, 1, (len(RULES) + LAMPS + 1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rule, self.place, self.clock = options["rule"], 0, 0
        self.lamps = np.where(self.np_random.random(LAMPS) < 0.5, -1, 1)
        self.side = int(self.lamps[list(RULES[self.rule])].prod())
        return observe(self.rule, self.lamps, self.place), {}

    def step(self, action):
        self.place, self.clock = self.place + 2 * int(action) - 1, self.clock + 1
        reward, ended = float(self.place == HALF_LENGTH * self.side), abs(self.place) == HALF_LENGTH
        return observe(self.rule, self.lamps, self.place), reward, ended, self.clock == STEPS, {}

    def concept_labels(self):
        return {"side": self.side}


def success(model):
    """The greedy policy's exact success rate, over every rule and every setting of the lamps."""
    settings = 2 * (np.arange(2**LAMPS)[:, None] >> np.arange(LAMPS) & 1) - 1
    sides = np.concatenate([settings[:, list(lamps)].prod(1) for lamps in RULES])
    rules, lamps = np.arange(len(RULES)).repeat(len(settings)), np.tile(settings, (len(RULES), 1))
    place = np.zeros_like(sides)
    for _ in range(STEPS):
        actions = model.predict(observe(rules, lamps, place), deterministic=True)[0]
        place += (2 * actions - 1) * (abs(place) < HALF_LENGTH)
    return float((place == HALF_LENGTH * sides).mean())


def train(arm, seed, rounds=10, every=3 * ROLLOUT):
    options = {"steps": PROBE_STEPS, "act": "sample", "shuffled": arm == "shuffled", "seed": seed}
    curriculum = training.Curriculum(TASKS, SITE, ["side"], Corridor, **options)
    envs = make_vec_env(curriculum.make_env, ENVS, seed=seed)
    model = PPO("MlpPolicy", envs, seed=seed, **SETTINGS)
    callback = None if arm == "uniform" else curriculum.callback(every)
    curve = {0: success(model)}
    for _ in range(rounds):
        model.learn(every, callback, reset_num_timesteps=False)
        curve[model.num_timesteps] = success(model)
    if arm == "curriculum":
        print("last weights:", *(f"{share:.2f}" for share in curriculum.weights.values()))
    return curve


if __name__ == "__main__":
    publish(run_arms(train, ARMS, range(10)), __file__, "Episodes that end at the right side")
