import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageSequence

import mechrl
from mechrl import saliency, targets
from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.video import pictures_of
from mechrl.saliency import Saliency, overlay
from mechrl.saliency.drawing import movies
from mechrl.saliency.drawing.screens import locate
from tests.saliency.support import assert_agrees, linear_agent
from tests.support import a3c
from tests.support.data import noise
from tests.support.networks import NETWORKS, agent_of, situations

HOSTILE = "=1+1</script><b>"


def screens(count, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 255, (count, 12, 10, 3), dtype=np.uint8)
    return [Image.fromarray(each).resize((100, 120), Image.Resampling.NEAREST) for each in blocks]


def seen(pictures, top, left, bottom, right):
    crops = (x.crop((left, top, right, bottom)).convert("L") for x in pictures)
    return torch.tensor(np.stack([x.resize((40, 36), Image.Resampling.BOX) for x in crops]))[
        :, None
    ]


def result_of(maps, obs, episode=None):
    return Saliency(maps[:, None], obs, torch.zeros(len(maps)), episode=episode)


def changes(painted, blank):
    return np.asarray(painted).astype(int) - np.asarray(blank)


@pytest.mark.parametrize("region", [(0, 0, 120, 100), (20, 0, 110, 100), (7, 15, 115, 95)])
def test_the_crop_behind_an_observation_is_found(region):
    pictures = screens(4)

    assert np.abs(np.subtract(locate(seen(pictures, *region), pictures), region)).max() <= 1
    assert locate(seen(screens(4, seed=1), *region), pictures) is None


def test_a3cs_crop_is_that_on_its_card(agents):
    agent = a3c.load_a3c(agents)
    rows = mechrl.record(agent, steps=60, max_steps=60, sites=[])[30::10]

    assert locate(rows.obs, pictures_of(agent, None, rows)) == (35, 0, 195, 160)


def test_a_value_is_painted_where_it_is_on_the_screen_in_the_colour_of_its_sign():
    pictures = screens(2)
    obs, maps = seen(pictures, 30, 0, 102, 80), torch.zeros(2, 36, 40)
    maps[0, 5, 10], maps[1, 30, 3] = 1, -1

    painted, blank = (overlay(result_of(x, obs), pictures) for x in (maps, 0 * maps))

    for row, place in enumerate([(41, 21), (91, 7)]):
        touched = np.argwhere(changes(painted[row], blank[row]).any(2))
        assert np.abs(touched.mean(0) + 0.5 - place).max() <= 1
    (red, _, blue), (other_red, _, other_blue) = (
        painted[0].getpixel((21, 41)),
        painted[1].getpixel((7, 91)),
    )
    assert red > blue
    assert other_red < other_blue


def test_each_episode_has_one_scale():
    maps = torch.tensor([1.0, 4, 100, 400]).view(4, 1, 1).expand(4, 8, 8)
    result = result_of(maps, torch.zeros(4, 1, 8, 8), episode=torch.tensor([0, 0, 1, 1]))

    colours = [picture.getpixel((0, 0)) for picture in overlay(result)]

    assert result.limits().tolist() == [4, 4, 400, 400]
    assert colours[0] == colours[2] < colours[1] == colours[3]


def test_a_view_that_is_not_the_screen_is_drawn_on_the_observation():
    agent = mechrl.load("memory-gru")
    rows = mechrl.record(agent, steps=6, sites=[])
    result = saliency.occlusion(agent, rows)

    assert overlay(result, pictures_of(agent, None, rows)) == overlay(result)


def test_a_vector_gets_bars_with_the_environments_names():
    agent = agent_of(NETWORKS["mlp"](), env="CartPole-v1")
    result = saliency.input_x_gradient(agent, mechrl.record(agent, steps=5, sites=[]))

    (bars,) = result[3].plot().to_dict()["datasets"].values()

    drawn = {bar["name"]: bar["value"] for bar in bars}
    assert drawn["pole_angle"] == pytest.approx(result.values[3, 2].item())
    assert result.to_frame()["pole_angle"].tolist() == result.values[:, 2].tolist()
    with pytest.raises(NotApplicableError, match="bars"):
        overlay(result)


def test_a_result_comes_back_whole_and_its_names_stay_text(tmp_path):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(36 * 40, 2))
    pictures = screens(2)
    obs = {HOSTILE: seen(pictures, 0, 0, 120, 100).float()}
    agent = mechrl.wrap(net, obs, step=lambda x: net(x[HOSTILE] / 255), name=HOSTILE)
    result = saliency.object_masking(agent, obs, objects={HOSTILE: (0, 0, 9, 9)}).over(pictures)

    for suffix in ("safetensors", "html", "csv", "png"):
        result.save(tmp_path / f"result.{suffix}")

    loaded = Saliency.load(tmp_path / "result.safetensors")
    torch.testing.assert_close((loaded.values, loaded.screens), (result.values, result.screens))
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert loaded.settings == result.settings
    page = (tmp_path / "result.html").read_text()
    assert "<b>" not in page
    assert page.count("<image") == 2
    assert not any(name.startswith("=") for name in pd.read_csv(tmp_path / "result.csv"))


def test_actor_and_critic_from_shared_passes_equal_separate_maps():
    agent = agent_of(NETWORKS["residual"]())
    inputs = situations(agent, 2)

    heads = saliency.actor_and_critic(agent, inputs, "blur", stride=4)

    assert_agrees(heads["actor"].values, saliency.blur(agent, inputs, stride=4).values)
    critic = saliency.blur(agent, inputs, target=targets.value, stride=4)
    assert_agrees(heads["critic"].values, critic.values)
    torch.testing.assert_close(heads["critic"].target, critic.target)


def test_the_usual_method_blurs_only_pixels():
    for shape, method in {(4,): "occlusion", (5, 9, 9): "occlusion", (64, 64, 3): "blur"}.items():
        assert saliency.usual_method(linear_agent(shape)[0], noise(1, *shape)) == method


def frames_of(path):
    with Image.open(path) as gif:
        return [
            np.asarray(frame.convert("RGB")).astype(int) for frame in ImageSequence.Iterator(gif)
        ]


def test_a_movie_shows_the_recorded_episodes_maps_on_one_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(movies, "STEPS_AT_ONCE", 16)
    agent, options = mechrl.load("pong"), {"stride": 12}

    made = saliency.movie(agent, tmp_path / "pong.gif", max_steps=40, seed=3, options=options)

    rows = mechrl.record(agent, steps=40, max_steps=40, seed=3, sites=[])
    heads = saliency.actor_and_critic(agent, rows, **options)
    frames, pictures = frames_of(made.path), pictures_of(agent, None, rows)
    assert len(frames) == made.steps == 40
    for left, (head, result) in zip((0, 160 + movies.GAP), heads.items(), strict=True):
        assert made.limits[head] == pytest.approx(float(result.limits()[0]), rel=1e-3)
        row = int(result.maps().amax((1, 2)).argmax())
        panel = frames[row][movies.CAPTION_HEIGHT :, left : left + 160]
        assert np.abs(panel - np.asarray(overlay(result, pictures)[row])).max() < 40
        assert np.abs(panel - np.asarray(pictures[row])).max() > 80
    assert [path.name for path in tmp_path.iterdir()] == ["pong.gif"]


def test_a_movie_of_a_recurrent_agent_on_vectors_as_an_mp4(tmp_path):
    agent = agent_of(NETWORKS["lstm"]())

    made = saliency.movie(agent, tmp_path / "cart.mp4", "CartPole-v1", max_steps=6)

    rows = mechrl.record(agent, "CartPole-v1", steps=6, max_steps=6, sites=[])
    expected = saliency.occlusion(agent, rows, target=targets.value).limits()[0]
    assert made.limits["critic"] == pytest.approx(float(expected), rel=1e-3)
    assert cv2.VideoCapture(str(made.path)).get(cv2.CAP_PROP_FRAME_COUNT) == 6


def test_a_failed_movie_leaves_the_old_file(tmp_path):
    path = tmp_path / "cart.gif"
    path.write_text("old")

    with pytest.raises(NotApplicableError, match="vector"):
        saliency.movie(agent_of(NETWORKS["mlp"]()), path, "CartPole-v1", method="blur")

    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
