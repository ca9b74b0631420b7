"""`python -m benchmarks` leaves out no public method or command, and its table is current."""

import pytest
import typer

from benchmarks import __main__ as table
from benchmarks.job import Job, Peer, Race, all_jobs, measure
from mechrl import cli
from tests.support.public import functions

# These are a few lines each, or only draw.
UNTIMED = {
    *(
        "epsilon_greedy",
        "make_env",
        "to_activation_cache",
        "counterfactuals.observe",
        "teams.without",
    ),
    *(
        "saliency.chosen_lead",
        "saliency.policy_change",
        "saliency.usual_method",
        "shapley.spread_rows",
    ),
    "report.of_training",
}


def test_every_method_and_command_has_a_job():
    commands = {f"mechrl {name}" for name in typer.main.get_command(cli.app).commands}
    timed = {job.method for job in all_jobs()}
    assert (functions().keys() | commands) - timed == UNTIMED


def test_the_published_table_has_a_row_for_each_job():
    names = [job.name for job in all_jobs()]
    assert len(set(names)) == len(names)
    assert [name for name in names if f"\n| {name} |" not in table.PAGE.read_text()] == []


def test_the_fastest_peer_counts_once_its_share_is_scaled_up():
    now = [0.0]

    def taking(seconds):
        return lambda: now.append(now[-1] + seconds)

    peers = [Peer("partial", taking(1), share=0.1), Peer("whole", taking(8))]
    job = Job("method", lambda scale: Race("input", taking(4 * scale), peers), target=3)
    timing = measure(job, 1, clock=lambda: now[-1])

    assert (timing.peer, table.ratio(timing, job.target)) == ("whole", "**2.0×**")


def test_a_peer_that_disagrees_fails_the_job():
    def agree(ours, theirs):
        assert ours == theirs

    job = Job("method", lambda scale: Race("input", lambda: 1, [Peer("other", lambda: 2, agree)]))
    with pytest.raises(AssertionError):
        measure(job, 1)
