"""Prints 'N passed, N failed' from Bazel's build events, counting test cases.

Usage: count_results.py EVENTS_JSON [FAILED_STEPS]
"""

import json
import pathlib
import sys
import urllib.parse
import urllib.request
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree


def count(events: Iterable[dict[str, Any]]) -> tuple[int, int]:
    """Passed and failed cases. A crash, a timeout or a broken build is one failure."""
    passed = failed = 0
    succeeded = False
    for event in events:
        if "finished" in event:
            succeeded = event["finished"]["exitCode"]["name"] == "SUCCESS"
        if "testResult" in event:
            result = event["testResult"]
            outcomes = [{child.tag for child in case} for case in _cases(result)]
            failures = sum(bool(tags & {"failure", "error"}) for tags in outcomes)
            passed += sum(not tags & {"failure", "error", "skipped"} for tags in outcomes)
            failed += max(failures, result["status"] != "PASSED")
    return passed, max(failed, int(not succeeded))


def _cases(result: dict[str, Any]) -> list[ElementTree.Element]:
    for output in result.get("testActionOutput", ()):
        if output["name"] == "test.xml":
            path = urllib.request.url2pathname(urllib.parse.urlparse(output["uri"]).path)
            try:
                cases = ElementTree.parse(path).iter("testcase")
            except ElementTree.ParseError:  # The test died while it wrote its report.
                return []
            return [case for case in cases if case.get("status") != "notrun"]
    return []


def main(events: str, failed_steps: str = "0") -> int:
    path = pathlib.Path(events)
    passed, failed = count(map(json.loads, path.read_text().splitlines() if path.exists() else ()))
    failed += int(failed_steps)
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0 or passed == 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
