"""Private. A recording to a voice, and the files that voices are kept in."""
