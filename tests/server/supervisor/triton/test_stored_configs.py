import shutil

import rankline

STORED = 'parameters { key: "INTER_OP_THREAD_COUNT" value { string_value: "1" } }\n'


def test_inter_op_threads_are_never_written_and_a_stored_release_with_them_is_served(
    repositories, serve, tmp_path
):
    root = shutil.copytree(repositories["torchscript"], tmp_path / "repository")
    configs = list(root.glob("r1_*/config.pbtxt"))
    assert len(configs) == 2
    for config in configs:
        assert "INTER_OP_THREAD_COUNT" not in config.read_text()
        config.write_text(config.read_text() + STORED)
    with serve(root, "--engine", "triton") as server, rankline.Client(server.url) as client:
        assert client.recommend(history=["85123A", "22423"]).source == "model"
    assert all(config.read_text().endswith(STORED) for config in configs)
