"""The pack's nodes. Saved workflows hold widget values by position, so a new widget goes last in its node."""
