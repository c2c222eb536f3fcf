"""Send images to `forgedeploy serve`, using only Python's standard library.

FORGEDEPLOY_API_KEY=... python http_client.py http://127.0.0.1:8000 IMAGE...
"""

import json
import os
import sys
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path


def locate_forgery(server_url, image_path):
    """Post the file at `image_path` to `server_url`, retry on HTTP 429, and return the JSON result or an error."""
    boundary = uuid.uuid4().hex
    part_header = f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="photo"\r\n\r\n'
    body = part_header.encode() + Path(image_path).read_bytes() + f"\r\n--{boundary}--\r\n".encode()
    headers = {
        "Content-Type": f"multipart/form-data; boundary={boundary}",
        "X-API-Key": os.environ.get("FORGEDEPLOY_API_KEY", "").strip(),
    }
    while True:
        try:
            with urllib.request.urlopen(
                urllib.request.Request(f"{server_url}/v1/locate", body, headers), timeout=150
            ) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code != 429:
                return {"score": None, "forged": None, "error": f"{error.code}: {error.read().decode()}"}
            time.sleep(float(error.headers.get("Retry-After", 1)))


failed = False
for path in sys.argv[2:]:
    result = locate_forgery(sys.argv[1].rstrip("/"), path)
    failed |= "error" in result
    print(json.dumps({"path": path} | {key: result.get(key) for key in ("score", "forged", "error")}))
sys.exit(failed)
