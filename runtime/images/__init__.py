"""From files, bytes and arrays to upright pixels."""
