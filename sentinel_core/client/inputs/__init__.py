"""The files that users bring: prompt lists, tables and trajectories."""
