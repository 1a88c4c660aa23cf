import pytest
from torch import distributed

from rankline_contract.errors import ConfigError, RanklineError
from rankline_training.fit.distributed import liveness

# Both ranks are ready before the short time-out starts to count.
JOB = """
import os, pathlib, signal, sys, time
from rankline import cli
from rankline_training.fit.distributed import liveness, ranks
from rankline_training.tables.sharing import ParameterServer

here, fault = pathlib.Path(__file__).parent, sys.argv[1]
liveness._LAST_WORDS_SECONDS = 0
(here / f"ready{os.environ['RANK']}").touch()
while len(list(here.glob("ready*"))) < 2:
    time.sleep(0.01)

def freeze():
    (here / "frozen").touch()
    os.kill(os.getpid(), signal.SIGSTOP)

def app(prog_name):
    with ranks.joined("cpu"):
        if fault == "frozen":
            print(ranks.on_leader(lambda: time.sleep(6) or "Outlasted"), flush=True)
            ranks.on_leader(freeze)
        tables = ParameterServer(None, None)
        tables.together(lambda: None if ranks.leads() else time.sleep(600))

cli.app = app
cli.main()
"""


@pytest.fixture
def job(started, torchrun, tmp_path, monkeypatch):
    monkeypatch.setenv("RANKLINE_RANK_TIMEOUT", "4")
    (tmp_path / "job.py").write_text(JOB)
    return lambda fault: started(*torchrun(2), tmp_path / "job.py", fault)


def test_a_slow_leader_is_waited_for_and_a_frozen_one_is_not(job, eventually, tmp_path):
    with job("frozen") as running:
        running.wait_for(tmp_path / "frozen")
        eventually(lambda: "Rank 1 has lost rank 0" in running.log.read_text())
    assert running.log.read_text().count("Outlasted") == 2


def test_the_tables_groups_keep_the_same_time_out(job, eventually):
    with job("stuck") as running:
        eventually(lambda: "Error: Rank 0 has lost another rank" in running.log.read_text())
    assert "4000ms" in running.log.read_text()


@pytest.mark.parametrize(
    "error",
    [
        distributed.DistBackendError("ncclRemoteError: a remote process exited\nLast error: ..."),
        distributed.DistNetworkError("Failed to recv, got 0 bytes."),
        distributed.DistStoreError("wait timeout after 600000ms"),
        RuntimeError("NCCL communicator was aborted on rank 3."),
    ],
)
def test_nccl_and_the_store_are_understood_like_gloo(monkeypatch, error):
    monkeypatch.setattr(liveness, "_LAST_WORDS_SECONDS", 0)
    monkeypatch.setenv("RANK", "3")
    lost = pytest.raises(RanklineError, match=r"Rank 3 has lost .* --resume")
    with lost, liveness.explaining_losses():
        raise error
    with pytest.raises(RuntimeError, match="shapes"), liveness.explaining_losses():
        raise RuntimeError("The shapes differ.")


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "ten"])
def test_the_time_out_is_ten_minutes_or_a_number_of_seconds(monkeypatch, text):
    monkeypatch.delenv("RANKLINE_RANK_TIMEOUT", raising=False)
    assert liveness.timeout().total_seconds() == 600
    monkeypatch.setenv("RANKLINE_RANK_TIMEOUT", text)
    with pytest.raises(ConfigError, match="RANKLINE_RANK_TIMEOUT takes seconds"):
        liveness.timeout()
