"""Attribute the time of a `wbgan` command to its parts, for host.py and whole_run.py."""

import threading
from collections import Counter
from functools import wraps


class Profile:
    def __init__(self, clock):
        self.clock, self.seconds_by_part, self.nested = clock, Counter(), threading.local()

    def time_calls(self, owner, attribute, part):
        """Add each call's time, less that of the timed calls inside it, to `part` or `part(*arguments)`."""
        function, nested = getattr(owner, attribute), self.nested

        @wraps(function)
        def call(*arguments, **keywords):
            outer_seconds, nested.seconds, start_time = getattr(nested, "seconds", 0), 0, self.clock()
            try:
                return function(*arguments, **keywords)
            finally:
                seconds = self.clock() - start_time
                self.seconds_by_part[part(*arguments) if callable(part) else part] += seconds - nested.seconds
                nested.seconds = outer_seconds + seconds

        setattr(owner, attribute, call)

    def print_table(self, title, total_seconds, scale=1):
        other_seconds = total_seconds - self.seconds_by_part.total()
        print(f"| {title} | {total_seconds * scale:.2f} | |\n|---|---|---|")
        for part, seconds in (*self.seconds_by_part.most_common(), ("Other", other_seconds)):
            print(f"| {part} | {seconds * scale:.2f} | {seconds / total_seconds:.1%} |")
        print(flush=True)
