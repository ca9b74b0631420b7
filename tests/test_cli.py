import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mechrl
from mechrl import cli

QUICK = ["--steps", "1000", "--episodes", "3", "--max-steps", "100"]
NOT_TEXT = r"base64,[\w+/=]+|(?s:<script>.*?</script>)"
SCRIPT = """
import torch, mechrl
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, agent_of

def make_agent():
    return agent_of(NETWORKS["gru"](), act="sample", name="</title><b>mine")

def make_env():
    return Countdown()
"""


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run the command in `tmp_path`, and give its exit status or error message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MECHRL_DEBUG", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mechrl", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code

    return run


def timeline_data(page):
    return json.loads(re.search(r'id="timeline-data".*?>(.*?)</script>', page)[1])


def assert_is_a_whole_offline_report(page):
    headings = re.findall(r"<h2.*?>(.*?)</h2>", page)
    assert headings[0] == "Findings"
    assert {
        "What the agent represents",
        "Which channels drive its actions",
        "What steering does",
    } <= {*headings}
    assert page.count("<svg") == 6
    timeline = timeline_data(page)
    assert len(timeline["views"]) == 3
    assert len(timeline["always"]["pictures"][0][1]) == timeline["steps"] > 5
    assert page.count("data:image/gif") == 1
    assert not re.search(
        r"""(src|href)=["']?(?!data:|#)[^"']|\bnan\b""", re.sub(NOT_TEXT, "", page)
    )


@pytest.mark.parametrize(
    "name",
    [
        "dqn-CartPole-v1",
        "ppo-Acrobot-v1",
        "ppo-CartPole-v1",
        "ppo-Pendulum-v1",
        "qrdqn-CartPole-v1",
        "sac-Pendulum-v1",
    ],
)
def test_report_on_each_stable_baselines3_agent(run, agents, name):
    env = name.partition("-")[2]
    assert run("report", agents / f"sb3-{name}" / f"{env}.zip", "--env", env, *QUICK) == 0
    assert_is_a_whole_offline_report(Path("report.html").read_text())


def test_report_on_pong_says_that_its_episodes_are_shortened(run):
    assert (
        run("report", "pong", "--steps", 300, "--episodes", 2, "--max-steps", 60, "-o", "p.html")
        == 0
    )
    page = Path("p.html").read_text()
    assert_is_a_whole_offline_report(page)
    assert "each is cut at 60 steps" in page
    assert "ball_y" in page


def test_the_full_report_adds_the_slow_analyses(run, agents):
    checkpoint = agents / "sb3-ppo-Pendulum-v1" / "Pendulum-v1.zip"
    assert run("report", checkpoint, "--env", "Pendulum-v1", "--full", *QUICK) == 0
    headings = " ".join(re.findall(r"<h2.*?>(.*?)</h2>", Path("report.html").read_text()))
    for title in (
        "Whether it uses",
        "Where the decision forms",
        "A map of its states",
        "Its circuit",
    ):
        assert title in headings


@pytest.mark.parametrize(
    "options", ["", "--concept cue_is_key --mode noise", "--ablate mean --by unit"]
)
def test_patch_prints_and_saves_what_the_library_gives(run, capsys, options):
    assert run("patch", "memory-gru", "--steps", 200, "-o", "e.safetensors", *options.split()) == 0
    effects = mechrl.load_result("e.safetensors")
    assert (effects.gap is None) == ("--ablate" in options)
    assert effects.settings.get("mode") == {"": "denoise", "--c": "noise"}.get(options[:3])
    site = list(effects.values)[-1]
    assert re.search(rf"{site} +{effects.top(site)[0]} ", capsys.readouterr().out)


def test_report_from_factories_names_what_does_not_apply_and_escapes_names(run):
    Path("mine.py").write_text(SCRIPT)
    assert run("report", "mine.py:make_agent", "--env", "mine.py:make_env") == 0
    page = Path("report.html").read_text()
    assert "Countdown does not render pictures" in page
    assert "&lt;/title&gt;&lt;b&gt;mine" in page
    assert "<b>mine" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pong --site hiden", "No site is named 'hiden'. Did you mean 'hidden'?"),
        ("pong --env CartPole-v1", "CartPole-v1"),
        ("{zip} --env Acrobot-v1", "does not fit Acrobot-v1: it expects observations of shape"),
        ("{zip}", "--env"),
        ("{zip} --env CartPole-v1 --concept pole", "No concept is named 'pole'"),
        ("missing.zip --env CartPole-v1", "no checkpoint file at missing.zip"),
        ("cut.zip --env CartPole-v1", "cut.zip"),
        ("mine.py:make_agnt", "Did you mean 'make_agent'"),
        ("pong -o cut.zip", "must end in .html"),
        ("pong -o nowhere/report.html", "its folder does not exist"),
    ],
)
def test_a_failure_is_one_message_and_leaves_the_earlier_report(run, agents, arguments, message):
    checkpoint = agents / "sb3-ppo-CartPole-v1" / "CartPole-v1.zip"
    Path("cut.zip").write_bytes(checkpoint.read_bytes()[:50_000])
    Path("mine.py").write_text(SCRIPT)
    Path("report.html").write_text("earlier")
    said = run("report", *(word.format(zip=checkpoint) for word in arguments.split()))
    assert message in said
    assert "\n" not in said
    assert not re.match(r"Error: \w+Error", said)
    assert Path("report.html").read_text() == "earlier"


def test_the_installed_command_fails_without_a_traceback_and_helps_without_torch(tmp_path):
    command = Path(sys.executable).with_name("mechrl")
    failed = subprocess.run(
        [command, "report", "missing.zip"], capture_output=True, text=True, cwd=tmp_path
    )
    assert failed.returncode == 1
    assert failed.stderr.startswith("Error: There is no checkpoint")
    check = "import sys, mechrl.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
