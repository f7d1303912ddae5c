"""The bundle format: the manifest, its probes and its rating scale."""
