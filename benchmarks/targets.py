"""Check measurements against their targets."""

import json
import sys

from forgedeploy import hardware


class Targets:
    """This class prints each measurement with its target, and counts the missed targets."""

    def __init__(self) -> None:
        self._missed_count = 0
        print(json.dumps(hardware.describe_machine()))

    def check_minimum(self, description: str, value: float, target: float) -> None:
        self._report(description, value, f"at least {target:g}", value >= target)

    def check_maximum(self, description: str, value: float, target: float) -> None:
        self._report(description, value, f"at most {target:g}", value <= target)

    def _report(self, description: str, value: float, target: str, is_met: bool) -> None:
        self._missed_count += not is_met
        print(f"{'met   ' if is_met else 'MISSED'} {description}: {value:.3g} ({target})", flush=True)

    def exit(self) -> None:
        """Exit with status 1 if any target was missed, and 0 otherwise."""
        sys.exit(bool(self._missed_count))
