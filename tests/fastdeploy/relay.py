"""Start FastDeploy's API server with these arguments, and be its client inside the namespace.

Each line of input is a list of request bodies, which are sent at once. Each line of output is
their [status, body], where a stream's body is the list of its events.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx

client = httpx.Client(base_url="http://127.0.0.1:8180", timeout=200)


def post(body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    response = client.post(path, json=body)
    if not response.text.startswith("data: "):
        return response.status_code, response.json()
    events = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    return response.status_code, [json.loads(event) for event in events if event != "[DONE]"]


def is_up():
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def main():
    command = [sys.executable, "-m", "fastdeploy.entrypoints.openai.api_server", *sys.argv[1:]]
    with Path("server.log").open("w") as log:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", "8180"], stdout=log, stderr=log
        )
    while not is_up():
        if server.poll() is not None:
            sys.exit(f"the server ended:\n{Path('server.log').read_text()[-3000:]}")
        time.sleep(0.5)
    for line in sys.stdin:
        bodies = json.loads(line)
        with ThreadPoolExecutor(len(bodies)) as pool:
            print(json.dumps(list(pool.map(post, bodies))), flush=True)


if __name__ == "__main__":
    main()
