"""Trajectories, ego state, cameras, scenes and reasoning rules. This package does not depend on any model."""
