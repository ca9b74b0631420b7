import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mechrl
from mechrl import cli
from tests.report.support import run_code, timeline_data

QUICK = ["--steps", "240", "--episodes", "2", "--max-steps", "30"]
NOT_TEXT = r"base64,[\w+/=]+|(?s:<script>.*?</script>)"
SCRIPT = """
import torch, mechrl
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, agent_of

def make_agent():
    torch.manual_seed(0)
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


def assert_is_a_whole_offline_report(page):
    headings = re.findall(r"<h2.*?>(.*?)</h2>", page)
    assert headings[:2] == ["Findings", "The agent at play"]
    in_order = ["What it represents", "Its circuit", "What steering does", "Its features"]
    assert [heading for heading in headings if heading in in_order] == in_order
    timeline = timeline_data(page)
    assert timeline["views"]
    assert len(timeline["always"]["films"][0][1]) == len(timeline["rows"]) > 5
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
        run("report", "pong", "--steps", 200, "--episodes", 2, "--max-steps", 40, "-o", "p.html")
        == 0
    )
    page = Path("p.html").read_text()
    assert_is_a_whole_offline_report(page)
    assert "each is cut at 40 steps" in page
    assert "ball_y" in page
    assert "RIGHTFIRE" in dict(timeline_data(page)["always"]["bars"])["Probabilities"]["names"]
    assert "Playing through the autoencoder; Shapley values:" in page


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


@pytest.mark.parametrize(
    "arguments",
    [
        "report mine.py:make_agent --env mine.py:make_env --steps 100 --episodes 2",
        "report speaker-listener --teammate listener_0 --device cpu --steps 60 --max-steps 6",
        "sae memory-gru --steps 60 --samples 500 --episodes 2 --max-steps 8 --cards 2 -o report.html",
    ],
)
def test_the_code_on_a_page_runs_by_itself_and_prints_the_pages_numbers(run, arguments):
    Path("mine.py").write_text(SCRIPT)
    assert run(*arguments.split()) == 0
    page = Path("report.html").read_text()
    first = page.partition('id="findings"')[2].partition("</li>")[0]
    printed = run_code(html.unescape(re.search("(?s)<pre>(.*?)</pre>", first)[1]))
    shown = re.findall(r'class="value">(.*?)<', first)
    assert len(shown) > 1
    for text, (_, numbers) in zip(shown, printed, strict=True):
        assert abs(float(text) - numbers[0]) <= 0.51 / 10 ** len(text.partition(".")[2])
    assert f"mechrl {arguments}" in page
    assert ("Countdown does not render pictures" in page) == ("mine.py" in arguments)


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
        ("net.pt --env CartPole-v1", "as in my_agent.py:make_agent"),
        ("mine.py:make_agnt", "Did you mean 'make_agent'"),
        ("memory-gru --teammate a", "memory-gru is a single agent"),
        ("spread --teammate agent0", "Did you mean"),
        ("spread --concept agent_0.x", "Pick a teammate"),
        ("memory-gru --device gpu", "The device 'gpu' cannot be used"),
        ("pong -o link.html", "must end in .html"),
        ("pong -o cut.zip", "must end in .html"),
        ("pong -o nowhere/report.html", "its folder does not exist"),
    ],
)
def test_a_failure_is_one_message_and_leaves_the_earlier_report(run, agents, arguments, message):
    checkpoint = agents / "sb3-ppo-CartPole-v1" / "CartPole-v1.zip"
    Path("cut.zip").write_bytes(checkpoint.read_bytes()[:50_000])
    Path("mine.py").write_text(SCRIPT)
    Path("link.html").symlink_to("cut.zip")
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
