import http.server
import json
import threading

import pytest

from latentvla_jax.cli.main import main
from latentvla_jax.evaluation import text_metrics
from tests.fixtures.result_rows import API_KEY


@pytest.fixture
def evaluate(capsys):
    """Returns a function that runs the command and returns its summary. Its `log` attribute is the last stderr."""

    def run_command(benchmark, *results, **flags):
        flag_arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
        main(["evaluate", f"--benchmark={benchmark}", "--results", *map(str, results), *flag_arguments])
        output = capsys.readouterr()
        run_command.log = output.err
        return json.loads(output.out, parse_constant=pytest.fail)

    return run_command


@pytest.fixture
def write_json(tmp_path):
    def write_rows(name, rows):
        (tmp_path / name).write_text(json.dumps(rows))
        return tmp_path / name

    return write_rows


@pytest.fixture
def start_server(monkeypatch):
    """Starts mock endpoints that respond with `respond(request_number, body) -> (status, content or header value)`."""
    monkeypatch.setenv("JUDGE_KEY", API_KEY)
    monkeypatch.setattr(text_metrics, "_RETRY_DELAYS", (0, 0))
    servers = []

    def start_endpoint(respond):
        requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                requests.append((self.path, self.headers["Authorization"], body))
                status, text = respond(len(requests), body)
                self.send_response(status, text)
                self.send_header("Retry-After" if status == 429 else "Location", text)
                self.end_headers()
                self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/v1", requests

    yield start_endpoint
    for server in servers:
        server.shutdown()
        server.server_close()
