import sys
from pathlib import Path

# A benchmark is a script, and finds its parts beside itself.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
