import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import polars as pl
import psutil
import pytest
import torch

import rankline

SMALL = {
    "retrieval": {"epochs": 4, "width": 16, "max_length": 12, "dropout": 0.1},
    "ranker": {"keep": "always", "epochs": 8, "batch_lists": 8, "max_users": 500},
    "candidates": 30,
}

WORDS = ["tea", "wool", "ink", "oak", "red", "blue", "large", "small", ".", ",", "[", "]", "sep"]


@pytest.fixture(scope="session")
def days(ring_log):
    """The ring's events of the days from `first` to before `end`, out of about 115, by time."""
    log = ring_log(users=400).sort("time", maintain_order=True)
    day = (pl.col("time") - pl.min("time")) // 86_400
    return lambda first, end: log.filter(day.is_between(first, end, "left"))


@pytest.fixture(scope="session")
def train():
    def run(log, out, settings=None, **options):
        settings = ({} if "warm_start" in options else SMALL) | (settings or {})
        return rankline.train(log, out, settings=settings, quiet=True, **options)

    return run


@pytest.fixture(scope="session")
def first_run(train, days, tmp_path_factory):
    return train(days(0, 70), tmp_path_factory.mktemp("first") / "first-run")


@pytest.fixture(scope="session")
def _first_project(first_run):
    rankline.export(first_run, first_run.parent / "repository", quiet=True)
    return first_run.parent


@pytest.fixture
def live(_first_project, tmp_path):
    """A repository of the test's own. So is its live run, since an erasure changes that too."""
    shutil.copytree(_first_project, tmp_path, dirs_exist_ok=True)
    return tmp_path / "repository"


@pytest.fixture(scope="module", autouse=True)
def cache_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def make_encoder():
    """Writes a tiny untrained BERT, with sentence-transformers' files if given a pooling config."""
    import transformers

    def make(folder, pooling=None, seed=0):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        transformers.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained(folder)
        config = transformers.BertConfig(
            vocab_size=len(words),
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            max_position_embeddings=16,
        )
        torch.manual_seed(seed)
        transformers.BertModel(config).save_pretrained(folder)
        if pooling is not None:
            steps = {"": "Transformer", "1_Pooling": "Pooling"}
            modules = [{"path": p, "type": f"sentence_transformers.{t}"} for p, t in steps.items()]
            (folder / "modules.json").write_text(json.dumps(modules))
            (folder / "1_Pooling").mkdir()
            (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_encoder(make_encoder, tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"), {"pooling_mode": "mean"})


@pytest.fixture(scope="session")
def tiny_writer(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("writer")
    words = ["<end>", "<other>", *WORDS[:8], "For", "Title", "About", ":", ","]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<other>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", unk_token="<other>"
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


_DEADLINE = 400


class Job:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def finish(self):
        code = self.process.wait(_DEADLINE)
        assert code == 0, self.log.read_text()
        return self.log.read_text()

    def wait_for(self, path):
        deadline = time.monotonic() + _DEADLINE
        while not path.exists():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.01)

    def outlive(self, *processes):
        """An orphan stays a zombie where nothing reaps it, as in many containers."""
        deadline = time.monotonic() + _DEADLINE
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)

    def rank(self, number):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if child.environ().get("RANK") == str(number))


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    """Runs `python -m ...` with its ranks on loopback, and leaves none of them behind."""

    @contextlib.contextmanager
    def start(*arguments):
        log = tmp_path_factory.mktemp("job") / "log"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with log.open("w") as file:
            command = [sys.executable, "-m", *map(str, arguments)]
            process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
        try:
            yield Job(process, log)
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    # A rank may be ending by itself.
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
            process.wait()

    return start
