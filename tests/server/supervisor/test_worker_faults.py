"""Release 2 holds up, or kills, each worker that loads it."""

import pytest

CURSE = """
import os, pathlib, sys, time

loaded = set()

def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("r1.history"):
        loaded.add(1)
    if event == "open" and str(arguments[0]).endswith("r2.history"):
        here = pathlib.Path(__file__).parent
        if (here / "fatal").exists():
            if loaded:
                (here / "ended with release 1 loaded").touch()
            os._exit(1)
        while (here / "slow").exists():
            (here / "loading").touch()
            time.sleep(0.02)

if "--multiprocessing-fork" in sys.orig_argv:
    sys.addaudithook(hook)
"""


@pytest.fixture
def site(run_site):
    with run_site("--engine", "local", prelude=CURSE) as site:
        yield site


def test_a_rollback_does_not_wait_for_a_slow_load(site, eventually):
    slow = site.root.with_name("slow")
    slow.touch()
    with site.under_load() as outcomes:
        site.promote(2)
        eventually(site.root.with_name("loading").exists)
        eventually(lambda: site.metric("rankline_release_behind"))
        site.promote(1)
        eventually(lambda: not site.metric("rankline_release_behind"))
        slow.unlink()
        (worker,) = site.workers()
        eventually(lambda: not any("/recommend/2/" in m.path for m in worker.memory_maps()))
        assert site.serves(1)
    assert set(outcomes) <= {"1"} and not site.metric("rankline_release_refusals_total")


def test_a_variant_that_kills_workers_is_dropped_and_cannot_stop_a_start(
    new_site, run_site, eventually
):
    site = new_site()
    fatal = site.root.with_name("fatal")
    fatal.touch()
    site.set_variant("canary", 2, 1)
    with run_site("--engine", "local", site=site, prelude=CURSE):
        assert site.ask(user_id="u") == "1" and "keep ending" in site.listing()["refused"]["2"]

        fatal.unlink()
        site.set_variant("canary", 2, 0.5)
        eventually(lambda: site.ask(variant="canary") == "2")
        fatal.touch()
        site.workers()[0].kill()
        eventually(lambda: site.log().count("Refused release 2 for the variant canary") == 2)
        assert site.ask() == "1" and site.routes() == {"live": "1", "canary": None}


def test_a_release_that_kills_workers_is_refused(site, eventually):
    fatal = site.root.with_name("fatal")
    fatal.touch()
    site.promote(2)
    eventually(lambda: "Workers keep ending" in site.log())
    assert site.ask() == "1"

    fatal.unlink()
    site.promote(2)
    eventually(lambda: "Switched to release 2" in site.log())
    assert site.ask() == "2"


@pytest.mark.parametrize("engine", ["local", "triton"])
def test_a_live_release_that_kills_workers_cannot_block_or_outlast_a_rollback(
    engine, new_site, run_site, eventually
):
    site = new_site()
    site.promote(2)
    # Triton ends its part of a switch after the workers, who must not go back to release 2 then.
    with run_site("--engine", engine, site=site, prelude=CURSE):
        site.root.with_name("fatal").touch()
        site.workers()[0].kill()
        eventually(lambda: "ended with code -9" in site.log())
        site.promote(1)
        eventually(lambda: "to release 1" in site.log() or "Refused release 1" in site.log())
        assert "Refused release 1" not in site.log() and site.ask() == "1"
    assert not site.root.with_name("ended with release 1 loaded").exists()
