import socket

import pytest

from rankline_contract.errors import ServingError
from rankline_server.common.ports import free_port, listen, reachable, require_free


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


IPV6 = pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", pytest.param("::1", marks=IPV6)])
def test_a_taken_port_is_named_with_its_flag(host):
    with listen(host, 0, "--port") as listener:
        port = listener.getsockname()[1]
        with pytest.raises(ServingError, match=f"Port {port} .* in use.* --other-port"):
            require_free(host, port, "--other-port")


def test_a_port_is_free_again_right_after_its_server_closes():
    port = free_port()
    with listen("127.0.0.1", port, "--port") as listener:
        client = socket.create_connection(("127.0.0.1", port))
        listener.accept()[0].close()
        client.close()
    with listen("127.0.0.1", port, "--port") as again:
        assert again.getsockname()[1] == port


@pytest.mark.parametrize(
    ("host", "port", "flag"),
    [("127.0.0.1", 65536, "--port"), ("127.0.0.1", -1, "--port"), ("a..b", 0, "--host")],
)
def test_bad_addresses(host, port, flag):
    with pytest.raises(ServingError, match=flag):
        listen(host, port, "--port")


def test_wildcards_are_reached_on_loopback():
    hosts = ["0.0.0.0", "::", "::1", "[::1]", "localhost"]
    assert [*map(reachable, hosts)] == ["127.0.0.1", "[::1]", "[::1]", "[::1]", "localhost"]
