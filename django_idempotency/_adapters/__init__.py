"""The ways in. Each translates a framework's calls into work for the core."""
