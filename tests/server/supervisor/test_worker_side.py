"""One worker's releases and engine, with the test in the place of the supervisor and Triton."""

import asyncio
import socket
from dataclasses import replace

import pytest

from rankline_contract.errors import ServingError
from rankline_contract.manifest import release as release_module
from rankline_contract.manifest.release import Release
from rankline_contract.recommender.query import Query
from rankline_server.common.options import WorkerSetup
from rankline_server.common.worker_protocol import ControlSocket, DesiredState, WorkerState
from rankline_server.engines.engine import TritonEngine
from rankline_server.loading import switching
from rankline_server.loading.release import LoadedRelease
from rankline_server.loading.switching import Releases
from rankline_server.supervisor.release_checks import check


def test_a_release_is_held_until_drained_and_verified_only_if_it_changed(new_site, monkeypatch):
    site, verified, verify = new_site(), [], release_module.verify
    first, second = ({name: check(site.root, "recommend", int(name))[1]} for name in "12")
    monkeypatch.setattr(release_module, "verify", lambda *a: verified.append(a) or verify(*a))
    monkeypatch.setattr(switching, "_RETRY_SECONDS", 0)

    async def main():
        ours, theirs = socket.socketpair()
        control, serials = await ControlSocket.open(ours), iter(range(10**9))
        releases = Releases(WorkerSetup(site.root, None), LoadedRelease, theirs)

        async def order(desired, until):
            while True:
                control.send(replace(desired, serial=(serial := next(serials))))
                while (report := WorkerState(**await control.receive())).serial < serial:
                    pass
                if until(report):
                    return report
                await asyncio.sleep(0.01)

        starting = asyncio.create_task(releases.start())
        await order(DesiredState(first | second), lambda report: report.ready == ["1", "2"])
        assert not starting.done() and not verified
        await order(DesiredState(first | second, "1"), lambda _: starting.done())
        with releases.current as old:
            report = await order(DesiredState(second, "2"), lambda _: releases.current.name == "2")
            await asyncio.sleep(0.05)
            assert sorted(report.held) == ["1", "2"]
            steps = old.pipeline.recommend([Query(old.snapshot.at(0))])
            assert old.engine.run_now(steps)[0].source == "model"
        await order(DesiredState(second, "2"), lambda report: report.held == ["2"])

        with site.damaged("r1_rank/1/model.onnx", lambda content: content[:-1]):
            report = await order(DesiredState(first, "1"), lambda report: report.failed)
            assert "checksum differs" in report.failed["1"] and releases.current.name == "2"
        await order(DesiredState(first, "1"), lambda _: releases.current.name == "1")
        await releases.close()
        control.close()

    asyncio.run(asyncio.wait_for(main(), 120))


def test_after_one_unanswered_call_the_others_fail_without_waiting(two_releases):
    async def main():
        release = Release.live(two_releases)
        engine = TritonEngine(release, f"127.0.0.1:{silent.getsockname()[1]}", 0.05)
        with pytest.raises(ServingError, match="no answer within"):
            await engine.run(release.warm_up())
        assert not engine.healthy
        # It fails in its first step, before it could wait for anything.
        with pytest.raises(ServingError, match="no answer within"):
            engine.run(release.warm_up()).send(None)
        await engine.close()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(main())
