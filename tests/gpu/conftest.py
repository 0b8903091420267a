import sys
from pathlib import Path

# The checks are those of benchmarks/gpu.py, which finds its parts beside itself.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
