import subprocess
import sys


def run(folder, name, *arguments):
    """In its own process, where an adapter and the real package cannot disturb other tests."""
    command = [sys.executable, str(folder / "scripts" / name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
