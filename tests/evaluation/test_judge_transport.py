"""Tests of the judge's retries and proxy selection against local TCP servers."""

import base64
import json
import socket
import socketserver
import threading

import pytest

from latentvla_jax.evaluation import text_metrics
from latentvla_jax.utils.errors import InputError
from tests.fixtures.result_rows import API_KEY

PAIR = text_metrics.TextPair("row 1", "Go.", "Stop.")
BODY = json.dumps({"choices": [{"message": {"content": "80"}}]}).encode()
HEADER = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(BODY)


@pytest.fixture
def start_raw_server(monkeypatch):
    """Starts a server that sends `responses` in turn, one per connection. Returns its address and request headers."""
    monkeypatch.setenv("JUDGE_KEY", API_KEY)
    monkeypatch.setattr(text_metrics, "_RETRY_DELAYS", (0, 0, 0))
    servers = []

    def start_server(responses):
        requests = []

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                lines = [line.decode().strip() for line in iter(self.rfile.readline, b"\r\n")]
                headers = dict(line.split(": ", 1) for line in lines[1:])
                self.rfile.read(int(headers.get("Content-Length", 0)))
                requests.append(headers)
                self.wfile.write(responses[len(requests) - 1])

        servers.append(server := socketserver.TCPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"127.0.0.1:{server.server_address[1]}", requests

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


def test_judge_retries_dropped_connection_and_truncated_body(start_raw_server):
    address, requests = start_raw_server([b"", HEADER, HEADER + BODY])
    assert text_metrics.Judge(f"http://{address}/v1", "m", None, "Grade.").score_pairs([PAIR]).tolist() == [0.8]
    assert len(requests) == 3


def test_judge_error_omits_malformed_response(start_raw_server):
    address, requests = start_raw_server([f"{API_KEY}\r\n\r\n".encode()] * 4)
    with pytest.raises(InputError, match=r"--judge_url: .* did not respond") as raised:
        text_metrics.Judge(f"http://{address}/v1", "m", "JUDGE_KEY", "Grade.").check_connection(PAIR)
    assert len(requests) == 4 and API_KEY not in str(raised.value)


def test_judge_does_not_retry_refused_first_connection(monkeypatch):
    monkeypatch.setattr(text_metrics._JudgeRetry, "sleep", lambda *_: pytest.fail("The request was retried."))
    with socket.socket() as reserved:  # Bound but not listening, so it refuses connections.
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"--judge_url: .* cannot be reached"):
            text_metrics.Judge(f"http://127.0.0.1:{reserved.getsockname()[1]}/v1", "m", None, "").check_connection(PAIR)


def test_judge_tunnels_https_through_proxy_without_key(start_raw_server, monkeypatch):
    proxy, proxy_requests = start_raw_server([b"HTTP/1.1 403 Forbidden\r\n\r\n"] * 4)
    endpoint, endpoint_requests = start_raw_server([])
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://user:p%40ss@{proxy}")
    with pytest.raises(InputError, match="--judge_url"):
        text_metrics.Judge(f"https://{endpoint}/v1", "m", "JUDGE_KEY", "Grade.").check_connection(PAIR)
    assert f"Basic {base64.b64encode(b'user:p@ss').decode()}" in proxy_requests[0].values()
    assert API_KEY not in str(proxy_requests) and not endpoint_requests
