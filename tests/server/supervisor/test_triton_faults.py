"""Our own Triton fails in several ways. Requests are answered throughout, and it is mended."""

import psutil
import pytest

TRITON, STUB = r"^\S*/tritonserver ", r"triton_python_backend_stub \S*/{}/1/"
# Loading release 2's tensor model ends Triton while `fatal` exists, and its entry model `cursed`.
CURSE = """
import contextlib, pathlib, sys

if "serve" in sys.orig_argv:
    import psutil
    from rankline_server.supervisor.triton.control import Control

    async def load(self, model, config=None, load=Control.load):
        is_entry = model == "recommend" and 2 in config.version_policy.specific.versions
        file = pathlib.Path(__file__).with_name("cursed" if is_entry else "fatal")
        if (is_entry or model == "r2_retrieve") and file.exists():
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.name() == "tritonserver":
                        process.kill()
        await load(self, model, config)

    Control.load = load
"""


@pytest.fixture
def site(run_site):
    with run_site("--engine", "triton", "--triton-timeout", 0.5, prelude=CURSE) as site:
        yield site


@pytest.mark.parametrize(
    ("victim", "harm", "diagnosis"),
    [
        (TRITON, psutil.Process.kill, "Triton stopped"),
        (TRITON, psutil.Process.suspend, "Triton is frozen"),
        (STUB.format("r1_rank"), psutil.Process.kill, "lost a Python process of 'r1_rank'"),
        (STUB.format("recommend"), psutil.Process.suspend, "a frozen Python process"),
    ],
    ids=["killed", "frozen", "stub killed", "stub frozen"],
)
def test_popular_items_fill_in_until_triton_is_back(site, eventually, victim, harm, diagnosis):
    eventually(lambda: site.serves(1))
    restarts = site.metric("rankline_triton_restarts_total")
    old = site.processes(f"{TRITON}|triton_python_backend_stub")
    with site.under_load() as outcomes:
        (process,) = site.processes(victim)
        harm(process)
        eventually(lambda: diagnosis in site.log() and outcomes["popular"])
        assert site.call("/health/ready")[0] == 200
        eventually(lambda: site.metric("rankline_triton_restarts_total") == restarts + 1)
        eventually(lambda: site.serves(1) and site.metric("rankline_triton_up"))
    assert set(outcomes) <= {"1", "popular"}
    assert not any(process.is_running() for process in old)


def test_a_variants_models_are_watched_and_dropped_if_they_crash_triton(site, eventually):
    site.set_variant("canary", 2)
    eventually(lambda: site.ask(variant="canary") == "2")
    fatal = site.root.with_name("fatal")
    fatal.touch()
    site.processes(STUB.format("r2_retrieve"))[0].kill()
    eventually(lambda: "lost a Python process of 'r2_retrieve'" in site.log())
    eventually(lambda: "could not load it again" in site.listing()["refused"].get("2", ""))
    eventually(lambda: site.serves(1) and site.metric("rankline_triton_up"))
    assert site.routes() == {"live": "1", "canary": None}


def test_a_release_that_crashes_triton_is_refused_and_cannot_block_a_rollback(site, eventually):
    cursed = site.root.with_name("cursed")
    cursed.touch()
    site.promote(2)
    eventually(lambda: "Triton keeps failing" in site.log() and site.serves(1))

    cursed.unlink()
    site.promote(2)
    eventually(lambda: site.serves(2))
    cursed.touch()
    site.processes(TRITON)[0].kill()
    eventually(lambda: not site.metric("rankline_triton_up"))
    site.promote(1)
    eventually(lambda: "Refused release 1" in site.log() or site.serves(1))
    assert "Refused release 1" not in site.log()


def test_a_new_release_ends_an_outage_that_the_old_one_cannot(site, eventually):
    with site.damaged("r1_rank/1/model.onnx", lambda old: old[:-1]):
        site.processes(TRITON)[0].kill()
        eventually(lambda: site.ask() == "popular")
        eventually(lambda: "The models are out of service" in site.log())
        assert "r1_rank/1/model.onnx is damaged" in site.log()
        site.promote(2)
        eventually(lambda: site.serves(2))
