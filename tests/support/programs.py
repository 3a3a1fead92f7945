"""Running other programs."""

import subprocess


def run(*words, **options):
    """It must succeed, or the failure shows what it printed."""
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
