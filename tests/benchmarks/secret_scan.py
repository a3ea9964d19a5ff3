"""What `secrets()` finds where there should be nothing, and how its time grows with the size.

python -m tests.benchmarks.secret_scan [--show]
"""

import base64
import gzip
import json
import random
import sys
import sysconfig
import time
import uuid
from collections import Counter
from pathlib import Path

from checkvalve.masking.masker import Masker
from checkvalve.masking.scanner import Scanner
from tests.support.made_up import KEYS

PACKAGES = Path(sysconfig.get_path("purelib"))
NODE = Path(__file__).parents[1] / "node/node_modules"
MB = 1_000_000
EACH = 8 * MB

# Each is repeated to the size. Most begin a secret again and again, and never end one.
AWKWARD = {
    "letters": "a",
    "digits": "4",
    "groups of digits": "4242 ",
    "key prefixes": "sk-proj-",
    "JWT prefixes": "eyJ" * 9 + "-",
    "key headers": KEYS["private-key"].partition("\n")[0] + " " * 30,
    "one long key": KEYS["private-key"][:100] + "\n",
    "escapes": "%25",
    "short base64": "YWJjZGVmZ2hpamtsbW5vcHFy ",
    "keys": KEYS["stripe-key"] + " ",
}


def files(root, *patterns):
    """A seeded choice of whole files. Those of tests hold made-up keys on purpose."""
    found = sorted(path for pattern in patterns for path in root.rglob(pattern) if path.is_file())
    random.Random(1).shuffle(found)
    size = 0
    for path in (p for p in found if "test" not in str(p.relative_to(root))):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if len(data) < MB // 2:
            yield path.relative_to(root), data.decode(errors="replace")
            if (size := size + len(data)) > EACH:
                return


def records():
    """What APIs exchange, and packages do not hold: ids, times, amounts, hashes and images."""
    chance = random.Random(1)
    for number in range(14_000):
        record = {
            "id": str(uuid.UUID(int=chance.getrandbits(128))),
            "snowflake": chance.randrange(10**17, 10**19),
            "microseconds": chance.randrange(16 * 10**14, 19 * 10**14),
            "score": chance.random(),
            "sha": chance.randbytes(20).hex(),
            "image": base64.b64encode(chance.randbytes(60)).decode(),
        }
        yield number, json.dumps(record)


def seconds(work, *args):
    times = []
    for _ in range(3):
        began = time.process_time()
        work(*args)
        times.append(time.process_time() - began)
    return min(times)


def main():
    scanner = Scanner()
    scanner.is_asked = True
    corpora = {
        "Python": files(PACKAGES, "*.py"),
        "JavaScript and TypeScript": files(NODE, "*.js", "*.ts"),
        "JSON": files(PACKAGES, "*.json", "*.json.gz"),
        "generated records": records(),
    }
    for name, corpus in corpora.items():
        texts, found, began = list(corpus), Counter(), time.process_time()
        for place, text in texts:
            for hit in scanner.to_mask(text):
                found[hit.kind] += 1
                if "--show" in sys.argv:
                    print(f"  {place}: {text[max(0, hit.start - 40) : hit.end][:120]!r}")
        size, took = sum(len(text) for _, text in texts) / MB, time.process_time() - began
        print(f"{name}: {size:.1f} MB in {len(texts)} texts, {size / took:.1f} MB/s, {dict(found)}")
    ids = [str(random.Random(n).randrange(10**15, 10**16)) for n in range(20_000)]
    print(f"random 16-digit numbers: {sum(bool(scanner.kinds(n)) for n in ids) / len(ids):.1%}")

    print("time for 1 MB over the time for 125 kB (8 is linear), and seconds for 1 MB:")
    for name, part in AWKWARD.items():
        texts = [part * (size // len(part)) for size in (MB // 8, MB)]
        small, large = (seconds(Masker((), scanner).free_text, text) for text in texts)
        print(f"  {name}: {large / small:.1f}, {large:.2f}")


if __name__ == "__main__":
    main()
