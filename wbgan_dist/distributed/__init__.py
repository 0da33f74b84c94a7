"""Process groups, launchers, collectives and the watchdog."""
