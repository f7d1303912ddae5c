"""Camera streams: reading frames, scoring them, and raising alarms."""
