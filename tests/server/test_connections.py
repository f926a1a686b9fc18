"""Stalled clients, signals, the Host check and the request log."""

import json
import re
import signal
import socket
import sys
from urllib.parse import urlsplit

import httpx
import pytest

from stretto.server.guard import Access
from tests.support.serving import LETTERS, server

needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")


def connect(url, data=b""):
    address = urlsplit(url)
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.settimeout(60)
    client.connect((address.hostname, address.port))
    client.sendall(data)
    return client


def request(route, body, length=None):
    data = json.dumps(body)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


# The response is far larger than the kernel's buffers.
UNREAD = request("/tokenize", {"content": "x" * 500_000, "with_pieces": True})
STALLED = (b"", b"POST /tokenize HTTP/1.1\r\nHo", request("/tokenize", {}, length=100))


def test_a_client_that_sends_or_reads_nothing_is_dropped_after_the_timeout(model_path):
    with server(model_path, "--timeout", 1) as process:
        clients = [connect(process.url, data) for data in (*STALLED, UNREAD)]
        dropped = (line for line in process.stderr if "is dropped" in line)
        assert len([next(dropped) for _ in clients]) == 4
        assert httpx.get(f"{process.url}/health").status_code == 200
        for client in clients:
            client.close()


@needs_signals
@pytest.mark.slow
def test_stalled_clients_do_not_hold_up_a_shutdown(model_path):
    with server(model_path) as process:
        clients = [connect(process.url, data) for data in (*STALLED, UNREAD)]
        assert clients[-1].recv(12) == b"HTTP/1.1 200"
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        for client in clients:
            client.close()


@needs_signals
def test_a_second_signal_ends_the_server_in_the_middle_of_an_answer(model_path):
    endless = {"prompt": "a", "logit_bias": LETTERS}
    with (
        server(model_path, "-c", 1_000_000) as process,
        connect(process.url, request("/completion", endless)),
        connect(process.url) as idle,
    ):
        while not httpx.get(f"{process.url}/status/json").json()["tokens"]["generated"]:
            pass
        process.send_signal(signal.SIGTERM)
        assert idle.recv(1) == b""  # The first signal has been handled.
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM


def test_each_request_gets_one_line_without_its_text(model_path):
    function = {"type": "function", "function": {"name": "f"}}
    asked = {"messages": [{"role": "user", "content": "SECRET"}], "max_tokens": 3}
    asked |= {"tools": [function], "tool_choice": function}
    with server(model_path) as process, httpx.Client(base_url=process.url, timeout=60) as client:
        usage = client.post("/v1/chat/completions", json=asked).json()["usage"]
        choices = {"prompt": [5, 6, 7], "n": 4, "max_tokens": 2, "ignore_eos": True}
        client.post("/v1/completions", json=choices)
        client.get("/SECRET")
        client.get("/health")
        client.post("/v1/messages", json={"messages": "SECRET"})
        process.terminate()
        lines = [re.sub(r"\d+ ms", "T", line) for line in process.stderr.read().splitlines()]
    assert lines == [
        f"POST /v1/chat/completions 200: {usage['prompt_tokens']} prompt tokens (0 cached), "
        "3 generated, prefill T, decode T, total T",
        "POST /v1/completions 200: 3 prompt tokens (0 cached), "
        "8 generated, prefill T, decode T, total T",
        "GET (unknown route) 404: total T",
        "POST /v1/messages 400: total T",
    ]


@pytest.mark.slow
def test_a_log_that_nobody_reads_stalls_nothing(model_path):
    with server(model_path) as process, httpx.Client(base_url=process.url, timeout=30) as client:
        for _ in range(2000):  # Their lines are more than a pipe holds.
            assert client.get("/nothing").status_code == 404
        process.terminate()
        process.wait(30)


@pytest.mark.parametrize(
    ("name", "on_loopback", "on_the_network"),
    [
        ("localhost", True, True),
        ("proxy.example", True, True),
        ("192.168.1.7", False, True),
        ("[fe80::1]", False, True),
        ("gpubox", False, True),
        ("gpubox.local", False, True),
        ("own.example.org", False, True),
        ("rebound.example", False, False),
        ("192.168.1.7.rebound.example", False, False),
        ("gpubox.local.rebound.example", False, False),
    ],
)
def test_which_hosts_pass(name, on_loopback, on_the_network, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Own.example.org")
    assert Access(allowed_hosts=["Proxy.example"]).allows_host(name) == on_loopback
    public = Access(allowed_hosts=["Proxy.example"], listen_host="0.0.0.0", is_loopback=False)
    assert public.allows_host(name) == on_the_network


def test_only_a_key_lifts_the_host_check():
    assert not Access(is_loopback=False).allows_host("rebound.example")
    assert Access(["key"], is_loopback=False).allows_host("any.example")
