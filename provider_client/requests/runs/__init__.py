"""Fresh runs: those that a request asks for, reruns of traffic, and those that examine a flag."""
