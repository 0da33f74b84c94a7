"""Wall seconds to shard `hf://datasets/…` from the tests' mock of the Hub, with a delay for each request.

python benchmarks/hub.py
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import ThreadingHTTPServer
from pathlib import Path

LATENCY_SECONDS = 0.05
IMAGE_COUNTS = (200, 2000)
TESTS = Path(__file__).resolve().parents[1] / "tests"


def main():
    sys.path += [str(TESTS), str(TESTS / "data")]
    from streams import make_flat_png, make_zip
    from test_hub import URL, HubHandler

    class DelayedHandler(HubHandler):
        def do_GET(self):
            time.sleep(LATENCY_SECONDS)
            super().do_GET()

    server = ThreadingHTTPServer(("127.0.0.1", 0), DelayedHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "hush"}
    environment["HF_HUB_ETAG_TIMEOUT"] = "30"
    print("| Repository | Seconds | Downloads |\n|---|---|---|")
    for count in IMAGE_COUNTS:
        images = {f"{index}.png": index for index in range(count)}
        repositories = {
            f"{count:,} files": {name: make_flat_png(index) for name, index in images.items()},
            f"One zip of {count:,} images": {"images.zip": make_zip(images)},
        }
        for title, server.files in repositories.items():
            server.downloads, start_time = Counter(), time.perf_counter()
            with tempfile.TemporaryDirectory() as directory:
                command = [sys.executable, "-m", "wbgan_dist", "shard", URL, f"{directory}/out", "--size=8"]
                subprocess.run(
                    command, env=environment | {"HF_HOME": directory}, stdout=sys.stderr, check=True
                )
            print(f"| {title} | {time.perf_counter() - start_time:.1f} | {server.downloads.total():,} |")


if __name__ == "__main__":
    main()
